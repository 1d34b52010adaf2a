"""The work of `plan` and `preview`, which say what `train` would do without loading any weights.

Both call the code that `train` calls, so that their answers cannot differ from the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoestring.config import Config
from shoestring.data.corpus import Corpus, prepare
from shoestring.generation import IncrementalDetokenizer
from shoestring.modeling.resolve import ModelSource, find_model, load_tokenizer, probe_model
from shoestring.planner.hardware import Hardware, detect
from shoestring.planner.plan import ParallelDims, gpu_shortage, local_workers
from shoestring.planner.profile import BatchShape, ModelProfile
from shoestring.planner.report import PlanEstimate
from shoestring.run_dir import RunFolder
from shoestring.terminal import note
from shoestring.training.checks import disk_shortage, further_checkpoints, most_checkpoints, run_folder_bytes
from shoestring.training.setup import make_estimate, make_optim_spec, set_up

# A plan that is given no data assumes these values for what the data would decide.
_SEQ_LEN = 2048
_BATCH_TOKENS = 16384
_STEPS = 1000

_SHOWN_TOKENS = 200


@dataclass(frozen=True, repr=False)
class ChunkedCorpus(Corpus):
    """The data of a chunked model, whose preview also shows where the guide's chunks begin."""

    chunk_tokens: int

    def in_chunks(self, ids: Sequence[int]) -> str:
        """Returns an example on one line, with a bar between chunks. A character that spans two is in the second."""
        text = ""
        detokenizer = IncrementalDetokenizer(self.template.tokenizer)
        for position, token in enumerate(ids[:_SHOWN_TOKENS]):
            if position > 0 and position % self.chunk_tokens == 0:
                text += "│"
            piece, detokenizer = detokenizer.add(token)
            text += piece
        if len(ids) > _SHOWN_TOKENS:
            text += "…"
        return text.replace("\n", "\\n")


def plan_run(config: Config) -> PlanEstimate:
    """Plans from the model's config alone or, if there is data, exactly as `train` would."""
    source = find_model(config.job.model, config.model)
    workers = local_workers(config)
    # A run of one worker would be a process like this one. Several would start beside it, and have yet to take RAM.
    running_workers = 1 if workers == 1 else 0
    hardware = detect(config.placement, hypothetical=True, local_size=running_workers, out=config.job.out)
    parallel_dims = ParallelDims.of(config, workers, workers)
    if config.job.data:
        setup = set_up(config, source, hardware, parallel_dims)
        note("\n".join(setup.corpus.summary()))
        estimate = setup.estimate
        checkpoints = further_checkpoints(setup, estimate.workload.steps)
    else:
        estimate = _estimate_without_data(config, source, hardware, parallel_dims)
        checkpoints = most_checkpoints(config.saving, evaluates=config.data.holdout != 0)
    return replace(
        estimate,
        shortages=_shortages(estimate, config, checkpoints),
        run_folder_bytes=run_folder_bytes(estimate, config, checkpoints),
    )


def preview_data(config: Config) -> Corpus:
    """Reads, tokenizes and splits the data as `train` would."""
    source = find_model(config.job.model, config.model)
    corpus = prepare(
        config.job.data, load_tokenizer(source), config.data, seed=config.job.seed, context_tokens=source.context_tokens
    )
    if source.chunk_tokens:
        return ChunkedCorpus(**vars(corpus), chunk_tokens=source.chunk_tokens)
    return corpus


def _shortages(estimate: PlanEstimate, config: Config, checkpoints: int) -> tuple[str, ...]:
    """Returns what `train` would lack besides memory. A plan for another machine is not held to what this one has."""
    shortages = []
    workers = estimate.workload.parallel_dims.local_size
    if workers > 1 and config.placement.gpu_memory is None:
        shortages.append(gpu_shortage(config, workers))
    if estimate.hardware.present or config.job.out:
        folder = RunFolder(config.job.out or ".").path
        shortages.append(disk_shortage(estimate, config, folder, checkpoints))
    return tuple(shortage for shortage in shortages if shortage)


def _estimate_without_data(
    config: Config, source: ModelSource, hardware: Hardware, parallel_dims: ParallelDims
) -> PlanEstimate:
    structure = probe_model(source)
    batch_tokens = config.data.batch_tokens or _BATCH_TOKENS
    seq_len = config.data.seq_len or min(_SEQ_LEN, source.context_tokens or _SEQ_LEN, batch_tokens)
    packed = structure.supports_packing and config.data.pack
    batch = BatchShape(max(1, batch_tokens // seq_len), seq_len, packed)
    profile = ModelProfile.of(source, structure)
    steps = config.learning.steps or _STEPS
    return make_estimate(config, profile, batch, hardware, parallel_dims, make_optim_spec(config, profile), steps)
