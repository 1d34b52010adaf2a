"""Everything that is worked out before any weight loads."""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from shoestring.config import LEARNING_SECTIONS, Config, flag
from shoestring.data import Batches, Corpus, Rows, prepare
from shoestring.data.cache import Store
from shoestring.data.encoding import UNSCORED_BIT
from shoestring.engine.engine import Engine, Learner
from shoestring.errors import UserError
from shoestring.models.build import load_model
from shoestring.models.deferring import Unread
from shoestring.models.probe import examine
from shoestring.models.source import Source, load_tokenizer
from shoestring.models.stack import Stack
from shoestring.parallel.crew import Crew
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import detect, enforce
from shoestring.planning.plan import STORED_DTYPES
from shoestring.planning.planner import choose_numbers, make_plan
from shoestring.planning.team import Team
from shoestring.planning.workload import Workload

_PATHS = {
    "model",
    "data",
    "out",
    "tokenizer",
    "architecture",
    "guide",
    "eval_data",
    "test_data",
    "order",
    "chat_template",
}
_SMALL_EPOCH_STEPS = 100
_RATE_TIMES_WIDTH = 0.06  # 1e-4 for a 135M model, 1.5e-5 for an 8B one


@dataclass(frozen=True)
class Setup:
    config: Config  # settled: every default that follows the data or the machine has its value
    source: Source
    tokenizer: PreTrainedTokenizerBase
    vocabulary: int  # rows that the embeddings must have
    corpus: Corpus
    batches: Batches
    held_out: dict[str, Rows]
    forecast: Forecast


def set_up(config: Config, source: Source, workers: int, local_size: int, hypothetical: bool = False) -> Setup:
    team = Team.of(config, workers, local_size)
    if config.learning.nesterov and not config.learning.momentum:
        raise UserError("--nesterov needs a --momentum above 0.")
    if config.learning.momentum and config.learning.optimizer != "sgd":
        raise UserError("--momentum is for --optimizer sgd. AdamW's is --beta1.")
    hardware = detect(config.placement, hypothetical, local_size, config.job.out)
    tokenizer = load_tokenizer(source)
    corpus = prepare(
        config.job.data, tokenizer, config.data, seed=config.job.seed, context_tokens=source.context_tokens
    )
    vocabulary = needed_vocabulary(source, tokenizer, [part.store for part in corpus.parts])
    anatomy = examine(source)
    batches = corpus.batches(anatomy.packs)
    if config.syncing.sync != "exact" and batches.rows < team.replicas:  # an idle one would dilute the others' mean
        raise UserError(
            f"--sync {config.syncing.sync} needs a row a step for each of the {team.replicas} replicas. "
            f"Set --batch-tokens {team.replicas * corpus.seq_len} or more."
        )
    precision, compute = choose_numbers(config.numbers, hardware)
    epochs = config.learning.epochs or (2 if batches.steps_per_epoch < _SMALL_EPOCH_STEPS else 1)
    work = Workload.of(
        source,
        vocabulary,
        anatomy,
        config,
        precision,
        team,
        rows=batches.rows,
        seq_len=corpus.seq_len,
        packed=batches.packed,
        steps=config.learning.steps or epochs * batches.steps_per_epoch,
    )
    defaults = {"lr": _default_rate(config, work.width), "warmup": min(100, work.steps * 3 // 100)}
    settled = config.replace(
        **{name: value for name, value in defaults.items() if getattr(config.learning, name) is None},
        steps=work.steps,
        seq_len=work.seq_len,
        batch_tokens=config.data.batch_tokens or work.rows * work.seq_len,
        precision=precision,
        compute=compute,
    )
    forecast = Forecast(work, hardware, config.placement, make_plan(work, hardware, config.placement, compute))
    held_out, cap = corpus.held_out("eval", anatomy.packs), config.saving.eval_rows
    held_out = {name: replace(rows, edges=rows.edges[: cap and cap + 1]) for name, rows in held_out.items()}
    return Setup(settled, source, tokenizer, vocabulary, corpus, batches, held_out, forecast)


def needed_vocabulary(source: Source, tokenizer: PreTrainedTokenizerBase, stores: Sequence[Store]) -> int:
    """Many tokenizers know a few tokens that their model lacks. The model grows only if those are used or asked for."""
    rows = source.config.get_text_config().vocab_size
    if len(tokenizer) <= rows or source.settings.add_tokens or source.settings.tokenizer:
        return len(tokenizer)
    pieces = (piece for store in stores for piece in np.array_split(store.tokens, len(store.tokens) // 2**22 + 1))
    return len(tokenizer) if any((piece & ~UNSCORED_BIT >= rows).any() for piece in pieces) else rows


def agree(setup: Setup, crew: Crew) -> Setup:
    """Refuses workers that would learn different things, and gives all the plan that the smallest machine allows."""
    if len(crew.everyone) == 1:
        return setup
    config, forecast = setup.config, setup.forecast
    settings = config.flat(*LEARNING_SECTIONS, "saving") | {
        name: getattr(config.workers, name) for name in ("pipeline_stages", "shard")
    }
    own = {flag(name): value for name, value in settings.items() if name not in _PATHS} | {
        "the data": list(setup.corpus.fingerprints.values()),
        "the tokenizer": setup.corpus.train_tokens,
        "the model": forecast.work.parameters,
        "the device": forecast.plan.device,
    }
    first, *others = crew.everyone.share(own)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other[name] != first[name]]:
            raise UserError(
                f"Worker {rank} differs from worker 0 in {', '.join(differing)}. Give all the same command and files."
            )
    machines = crew.everyone.share([asdict(forecast.hardware), crew.local_size])
    hardware = replace(
        forecast.hardware,
        disk_budget_bytes=min(machine["disk_budget_bytes"] // count for machine, count in machines) * machines[0][1],
        gpu_budget_bytes=min(machine["gpu_budget_bytes"] for machine, _ in machines),
        host_budget_bytes=min(machine["host_budget_bytes"] // count for machine, count in machines) * machines[0][1],
    )
    work = replace(forecast.work, team=replace(forecast.work.team, local_size=machines[0][1]))
    # Reports may run the model, which takes every worker.
    placement, reporting = (
        type(getattr(config, part))(**crew.from_leader(config.flat(part))) for part in ("placement", "reporting")
    )
    setup = replace(setup, config=replace(config, reporting=reporting))
    return replace(
        setup,
        forecast=Forecast(work, hardware, placement, make_plan(work, hardware, placement, forecast.plan.asked_compute)),
    )


def load_engine(source: Source, forecast: Forecast, config: Config, vocabulary: int, crew: Crew) -> tuple[Engine, int]:
    """Also a checksum of samples of the weights, as they were loaded."""
    work, seed = forecast.work, config.job.seed
    learner = Learner(work.rule, work.freezer, config.syncing, seed) if work.rule else None
    enforce(forecast.hardware)
    for turn in range(max(crew.everyone.share(crew.local_size))):  # so that a machine holds the whole model only once
        with crew.together():
            if turn == crew.local_rank:
                unread: Unread = {}
                model = load_model(source, STORED_DTYPES[forecast.plan.precision], vocabulary, seed, unread)
                stack = Stack(model, work.anatomy, source.settings.router_loss)
                stack.unread, checksum = unread, 0
                for name in stack.layout.units[0] + stack.layout.units[1] + stack.layout.units[-1]:
                    stack.read(name)
                    checksum = zlib.crc32(
                        stack.weights[name].detach().flatten()[:4096].float().clone().numpy().tobytes(), checksum
                    )
                engine = Engine(stack, forecast.plan, crew, learner, Path(forecast.hardware.disk_folder))
    crew.connect_pipeline(engine.device)
    return engine, checksum


def _default_rate(config: Config, width: int) -> float:
    rate = min(2e-4, _RATE_TIMES_WIDTH / width) * (10 if config.model.from_scratch else 1)
    # SGD's step is the clipped gradient itself, which is far shorter than AdamW's.
    return float(f"{rate * (100 if config.learning.optimizer == 'sgd' else 1):.1e}")
