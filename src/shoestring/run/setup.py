"""Everything that is worked out before any weight loads."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from shoestring.config import Config
from shoestring.data import Batches, Corpus, Rows, prepare
from shoestring.data.cache import Store
from shoestring.data.encoding import UNSCORED_BIT
from shoestring.errors import UserError
from shoestring.models.layout import Anatomy
from shoestring.models.probe import examine
from shoestring.models.source import Source, load_tokenizer
from shoestring.parallel.crew import Crew
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import Hardware, detect
from shoestring.planning.planner import choose_numbers, make_plan
from shoestring.planning.team import Team
from shoestring.planning.workload import Workload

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


def survey(config: Config, crew: Crew) -> tuple[Hardware, Team]:
    """What every machine can do and the smallest can hold, so that all workers come to the same plan."""
    local_sizes = crew.everyone.share(crew.local_size)
    with crew.together():
        team = Team.of(config, len(crew.everyone), local_sizes[0])
        own = detect(config.placement, False, crew.local_size, config.job.out)
    machines = crew.everyone.share(asdict(own))
    least: dict[str, Any] = {
        name: min(machine[name] for machine in machines) for name, value in vars(own).items() if isinstance(value, int)
    }
    for name in ("host_budget_bytes", "disk_budget_bytes"):  # a machine's workers divide these among them
        shares = (machine[name] // size for machine, size in zip(machines, local_sizes, strict=True))
        least[name] = min(shares) * team.local_size
    return replace(own, **least), team


def set_up(config: Config, source: Source, hardware: Hardware, team: Team, resuming: bool = False) -> Setup:
    tokenizer = load_tokenizer(source)
    corpus = prepare(
        config.job.data,
        tokenizer,
        config.data,
        seed=config.job.seed,
        context_tokens=source.context_tokens,
        refuse_copies=not resuming,
    )
    if not resuming and config.job.out and (hidden := corpus.hidden_by(config.job.out)):
        raise UserError(
            f"--out {config.job.out} holds some of the data, such as {hidden}, and a run folder is never read as data. "
            "Give --out a new folder."
        )
    vocabulary = needed_vocabulary(source, tokenizer, [part.store for part in corpus.parts])
    anatomy = examine(source)
    batches = corpus.batches(anatomy.packs)
    if config.syncing.sync != "exact" and batches.rows < team.replicas:  # an idle one would dilute the others' mean
        raise UserError(
            f"--sync {config.syncing.sync} needs a row a step for each of the {team.replicas} replicas. "
            f"Set --batch-tokens {team.replicas * corpus.seq_len} or more."
        )
    epochs = config.learning.epochs or (2 if batches.steps_per_epoch < _SMALL_EPOCH_STEPS else 1)
    forecast = make_forecast(
        config,
        source,
        anatomy,
        hardware,
        team,
        vocabulary=vocabulary,
        rows=batches.rows,
        seq_len=corpus.seq_len,
        packed=batches.packed,
        steps=config.learning.steps or epochs * batches.steps_per_epoch,
    )
    held_out, cap = corpus.held_out("eval", anatomy.packs), config.saving.eval_rows
    held_out = {name: replace(rows, edges=rows.edges[: cap and cap + 1]) for name, rows in held_out.items()}
    return Setup(_settled(config, forecast), source, tokenizer, vocabulary, corpus, batches, held_out, forecast)


def make_forecast(
    config: Config,
    source: Source,
    anatomy: Anatomy,
    hardware: Hardware,
    team: Team,
    *,
    rows: int,
    seq_len: int,
    vocabulary: int = 0,
    packed: bool = False,
    steps: int = 0,
) -> Forecast:
    """For steps of `rows` rows. With no `steps`, the model is only evaluated."""
    precision, compute = choose_numbers(config.numbers, hardware, source.config.model_type)
    work = Workload.of(
        source, vocabulary, anatomy, config, precision, team, rows=rows, seq_len=seq_len, packed=packed, steps=steps
    )
    return Forecast(work, hardware, config.placement, make_plan(work, hardware, config.placement, compute))


def needed_vocabulary(source: Source, tokenizer: PreTrainedTokenizerBase, stores: Sequence[Store]) -> int:
    """Many tokenizers know a few tokens that their model lacks. The model grows only if those are used or asked for."""
    rows = source.config.get_text_config().vocab_size
    if len(tokenizer) <= rows or source.settings.add_tokens or source.settings.tokenizer:
        return len(tokenizer)
    pieces = (piece for store in stores for piece in np.array_split(store.tokens, len(store.tokens) // 2**22 + 1))
    return len(tokenizer) if any((piece & ~UNSCORED_BIT >= rows).any() for piece in pieces) else rows


def _settled(config: Config, forecast: Forecast) -> Config:
    work = forecast.work
    defaults = {"lr": _default_rate(config, work.width), "warmup": min(100, work.steps * 3 // 100)}
    return config.replace(
        **{name: value for name, value in defaults.items() if getattr(config.learning, name) is None},
        steps=work.steps,
        seq_len=work.seq_len,
        batch_tokens=config.data.batch_tokens or work.rows * work.seq_len,
        precision=work.precision,
        compute=forecast.plan.asked_compute,
    )


def _default_rate(config: Config, width: int) -> float:
    rate = min(2e-4, _RATE_TIMES_WIDTH / width) * (10 if config.model.from_scratch else 1)
    # SGD's step is the clipped gradient itself, which is far shorter than AdamW's.
    return float(f"{rate * (100 if config.learning.optimizer == 'sgd' else 1):.1e}")
