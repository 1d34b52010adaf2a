"""The work of `eval`: the loss, perplexity and token accuracy of any model, even one that is too large for the GPU.

It runs the training engine without an optimizer, and says so when a run's model is scored on its own training data.
"""

import math
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from shoestring.config import Config
from shoestring.data.corpus import Corpus, prepare, prepare_evaluation
from shoestring.data.holdout import trained_on
from shoestring.data.resolve import is_on_this_machine
from shoestring.device import fastest_fp32_products, restoring_allocator_limit
from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.resolve import ModelSource, find_model, load_tokenizer, probe_model
from shoestring.planner.hardware import Hardware, detect
from shoestring.planner.plan import ParallelDims
from shoestring.planner.profile import BatchShape, ModelProfile
from shoestring.run_dir import TRAINING_FILE, RunFolder
from shoestring.terminal import note
from shoestring.training.evaluate import Evaluation, evaluate
from shoestring.training.setup import load_engine, make_estimate, needed_vocabulary

# On a GPU, this many tokens take long enough to hide the transfer of offloaded weights.
_TOKENS_PER_PASS = {"cpu": 2048, "cuda": 32768}
_CONSEQUENCE = "so the score is better than new data would get"


@restoring_allocator_limit()
def score_model(config: Config) -> Evaluation:
    """Scores the model on all of the data, and on each source."""
    source = find_model(config.job.model, config.model)
    hardware = detect(config.placement)
    tokenizer = load_tokenizer(source)
    corpus = prepare_evaluation(
        config.job.data, tokenizer, config.data, stride=config.evaluating.stride, context_tokens=source.context_tokens
    )
    note("\n".join([*corpus.sources_summary(with_splits=False), *_training_notes(corpus, source)]))

    sources = corpus.held_out("eval", can_pack=False)
    first = next(iter(sources.values()))
    seq_len = first.seq_len
    vocabulary = needed_vocabulary(source, tokenizer, first.caches)
    rows_per_pass = max(1, _TOKENS_PER_PASS[hardware.device] // seq_len)
    rows = min(rows_per_pass, max(len(dataset) for dataset in sources.values()))
    config = _with_unrounded_weights(config, source, hardware)
    profile = ModelProfile.of(source, probe_model(source), vocabulary)
    estimate = make_estimate(config, profile, BatchShape(rows, seq_len), hardware, ParallelDims())
    estimate.check_fits()

    engine, _ = load_engine(source, estimate, config, vocabulary, ProcessGroups())
    has_room_for_kernels = estimate.reusable_bytes > 0
    with engine.malloc.caching(), fastest_fp32_products() if has_room_for_kernels else nullcontext():
        evaluation = evaluate(engine, sources, by_length=True)
    if not math.isfinite(evaluation.perplexity):
        compute = estimate.plan.asked_compute
        raise ShoestringError(f"The perplexity of {source.name} is not finite in {compute}. Check its weights.")
    return evaluation


def _training_notes(scored: Corpus, source: ModelSource) -> list[str]:
    """If the weights are a run's, returns a line for each source that the run trained on, in whole or in part."""
    run = _run_of(source)
    if run is None:
        return []
    trained = _training_corpus(run, source)
    if trained is not None:
        notes = []
        copied = trained_on(scored.parts, trained.parts, scored.template.tokenizer)
        for part, is_copied in zip(scored.parts, copied, strict=True):
            if is_copied.any():
                share = f"{is_copied.sum():,} of the {len(is_copied):,} examples"
                notes.append(f"Not held out: {run.path} trained on {share} of {part.name}, {_CONSEQUENCE}.")
        if notes:
            return notes
    # The files' hashes still tell when the data has moved, or is too repetitive for copies to stand out.
    training_names = run.config().job.data
    recorded = {value for name, value in run.recorded()["data_fingerprints"].items() if name in training_names}
    same = [name for name, value in scored.fingerprints.items() if value in recorded]
    if same:
        more = f" and {len(same) - 1:,} more" if len(same) > 1 else ""
        return [f"Not held out: {run.path} trained on {same[0]}{more}, {_CONSEQUENCE}."]
    if trained is None:
        return [f"Whether {run.path} trained on any of this is not known: its data is remote, or has moved or changed."]
    return []


def _run_of(source: ModelSource) -> RunFolder | None:
    """Returns the run whose result or checkpoint the model is, if there is one."""
    folder = Path(source.name)
    if not (folder / TRAINING_FILE).is_file():
        return None
    parent = folder.parent if len(folder.parts) > 1 else folder.absolute().parent
    run = RunFolder(parent.parent if parent.name == "checkpoints" else parent)
    with suppress(UserError):  # An export may lie beside some other config.yaml.
        run.recorded()
        return run
    return None


def _training_corpus(run: RunFolder, source: ModelSource) -> Corpus | None:
    """Returns the run's data as it was split for training, or None if it has changed or would have to be fetched."""
    with suppress(UserError):
        config = run.config()
        recorded = run.recorded()
        names = [*config.job.data, *config.data.eval_data, *config.data.test_data]
        if not all(is_on_this_machine(name) for name in names):
            return None
        corpus = prepare(
            config.job.data,
            load_tokenizer(source),
            config.data,
            seed=config.job.seed,
            context_tokens=source.context_tokens,
            refuse_copies=False,
        )
        has_same_files = list(corpus.fingerprints.values()) == list(recorded["data_fingerprints"].values())
        if "tokens_digest" in recorded:
            has_same_tokens = corpus.tokens_digest == recorded["tokens_digest"]
        else:  # Runs of version 0.2 recorded only a count.
            has_same_tokens = corpus.train_tokens == recorded["train_tokens"]
        if has_same_files and has_same_tokens:
            return corpus
    return None


def _with_unrounded_weights(config: Config, source: ModelSource, hardware: Hardware) -> Config:
    """Picks the number formats that were left on auto, so that nothing is rounded beyond the model's own files."""
    stored = source.config.dtype
    precision = config.numbers.precision
    if precision == "auto":
        precision = "compact" if stored == torch.bfloat16 else "exact"
    compute = config.numbers.compute
    if compute == "auto":
        if hardware.device == "cuda" and stored == torch.float16:
            compute = "fp16"
        elif hardware.device == "cpu" or stored != torch.bfloat16:
            compute = "fp32"
    return config.replace(precision=precision, compute=compute)
