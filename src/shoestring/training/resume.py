"""What a run records about itself, and how a resume is held to that record.

A resumed run must learn what it began with: the same settings, and the same tokens. Where it runs may change, and so
may the paths of its files, which can also differ between machines.
"""

import json
import math
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version
from typing import Any, Self

from shoestring import atomic
from shoestring.config import LEARNING_SECTIONS, Config, flag
from shoestring.config.file import DEFAULTS_KEY
from shoestring.config.settings import MemoryConfig, ModelConfig
from shoestring.data.resolve import absolute
from shoestring.distributed.groups import ProcessGroups
from shoestring.errors import UserError
from shoestring.modeling.resolve import ModelSource, find_model
from shoestring.planner.plan import Plan
from shoestring.planner.report import PlanEstimate
from shoestring.planner.search import kernel_options, make_plan
from shoestring.run_dir import Checkpoint, RunFolder
from shoestring.training.setup import RunContext

MODEL_PATHS = ("model", "tokenizer", "architecture", "guide")
DATA_PATHS = ("data", "eval_data", "test_data", "order", "chat_template")
PATHS = (*MODEL_PATHS, *DATA_PATHS, "disk_folder", "out")
# Data is held to its tokens, wherever it lies. A run may grow longer, and the rest does not decide what is learned.
_MAY_CHANGE = {*DATA_PATHS, "steps", "epochs", "encoding", "out", "ipfs_gateway", "trust_remote_code"}
# By default these follow from the data, the model or the machine.
_SETTLED_BY_THE_RUN = ("steps", "seq_len", "batch_tokens", "lr", "warmup", "precision", "compute")
_COMPARED_STEPS = 200


def portable(config: Config) -> Config:
    """Returns the config with its local paths made absolute, so that the run can be resumed from any directory."""
    settings = config.flat()
    local_paths = {}
    for name in (*MODEL_PATHS, "disk_folder"):
        # A name that is no path here is a Hub id, and stays as it is.
        if settings[name] and Path(settings[name]).expanduser().exists():
            local_paths[name] = Path(settings[name]).expanduser().absolute()
    return config.replace(**absolute(config.data, config.job.data), **local_paths)


def remember_own_paths(config: Config, comm: ProcessGroups, folder: RunFolder) -> None:
    """config.yaml has the first rank's paths. A machine whose own differ notes them on its disk, for a resume."""
    own = {name: value for name, value in portable(config).flat().items() if name in PATHS and name != "out"}
    first = comm.broadcast_object(own)
    if comm.local_rank > 0:
        return
    file = _paths_file(comm, folder)
    differing = {name: value for name, value in own.items() if value != first[name]}
    if differing:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(file, json.dumps(differing, indent=2))
    else:
        file.unlink(missing_ok=True)


def own_paths(comm: ProcessGroups, folder: RunFolder) -> dict[str, Any]:
    file = _paths_file(comm, folder)
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _paths_file(comm: ProcessGroups, folder: RunFolder) -> Path:
    """The file is numbered by machine, so that it is found again with another number of ranks on each."""
    return folder.paths_file(math.ceil((comm.world.rank - comm.local_rank) / comm.local_size))


def fixed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what is learned, or that make held-out losses comparable."""
    settings = config.flat(*LEARNING_SECTIONS) | {"eval_rows": config.saving.eval_rows}
    return {name: value for name, value in settings.items() if name not in _MAY_CHANGE}


def versions() -> dict[str, str]:
    found = {"python": python_version()}
    for package in ("shoestring", "torch", "transformers"):
        # A source tree that is not installed has no version.
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def first_record(asked: Config, context: RunContext) -> dict[str, Any]:
    """Returns the facts that a new run writes under `recorded` in its config.yaml."""
    guide = context.source.guide
    return {
        "model_revision": context.source.revision,
        "guide_revision": guide.revision if guide else None,
        "versions": versions(),
        "git_commit": _git_commit(),
        **data_record(context),
        DEFAULTS_KEY: settled_defaults(asked, context.config),
        "router_loss_follows_config": True,
        "plan": None,
        "before": None,  # This becomes each source's held-out score at step 0.
        "result_step": None,  # This becomes the step at which model/ was written.
        "steps": None,  # This becomes the length that the latest `train` or `resume` set out to reach.
        "finished": False,
    }


def check_same_settings(saved: Mapping[str, Any], config: Config) -> None:
    now = fixed_settings(config)
    changes = [
        f"{flag(name)} was {was} and is now {now[name]}" for name, was in saved.items() if now.get(name, was) != was
    ]
    if changes:
        raise UserError(
            f"A resumed run must learn what it began with, but {'; '.join(changes)}. "
            "For that, start a new run with this one as its model."
        )


def data_record(context: RunContext) -> dict[str, Any]:
    corpus = context.corpus
    return {
        "data_fingerprints": corpus.fingerprints,
        "train_tokens": corpus.train_tokens,
        "tokens_digest": corpus.tokens_digest,
    }


def settled_defaults(asked: Config, settled: Config) -> dict[str, Any]:
    """Returns the settings that the user left open, with the values that the run gave them."""
    given = asked.flat()
    values = settled.flat()
    return {name: values[name] for name in _SETTLED_BY_THE_RUN if given[name] in (None, "auto")}


def _git_commit() -> str | None:
    """Returns the commit of the directory that the run was started in, if that is in a repository."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    return None


@dataclass(frozen=True)
class SavedRun:
    """A run folder as `resume` finds it."""

    config: Config
    recorded: dict[str, Any]
    checkpoint: Checkpoint | None  # This is the newest whole one.
    step_sizes: list[list[int]]  # Each of the first steps has its number, its tokens, and its scored tokens.

    @classmethod
    def read(cls, folder: RunFolder, comm: ProcessGroups) -> Self:
        """Every rank calls it, since only the first need have the folder."""
        found = None
        with comm.raise_on_all_ranks():
            if comm.is_main:
                recorded = folder.recorded()
                # If the user has moved model/ away, a resume writes it again.
                recorded["finished"] &= folder.model_folder.is_dir()
                newest = folder.newest_intact()
                found = folder.config().flat(), recorded, newest.manifest if newest else None, _step_sizes(folder)
        settings, recorded, manifest, step_sizes = comm.broadcast_object(found)
        return cls(Config.load(**settings), recorded, folder.checkpoint_of(manifest), step_sizes)

    @property
    def steps_done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def satisfies(self, config: Config) -> bool:
        """Whether the run is finished, and `config` asks for nothing more."""
        recorded = self.recorded
        ran_to_the_end = recorded["result_step"] == recorded["steps"]
        same_target = config.saving.stop_at_loss == self.config.saving.stop_at_loss
        return recorded["finished"] and (ran_to_the_end or same_target) and config.learning.steps == recorded["steps"]

    def check_same_settings(self, config: Config) -> None:
        check_same_settings(fixed_settings(self.config), config)
        # config.yaml itself may have been edited, so the checkpoint has a copy of the settings.
        if self.checkpoint:
            check_same_settings(self.checkpoint.manifest["settings"], config)

    def data_change(self, context: RunContext) -> str | None:
        """Says how the data differs from what the run began with, if it does."""
        corpus = context.corpus
        recorded = self.recorded
        if recorded.get("tokens_digest") == corpus.tokens_digest:
            return None
        before = recorded["data_fingerprints"]
        now = corpus.fingerprints
        if len(before) != len(now):
            return f"This run began with {', '.join(before)}, and is now given {', '.join(now)}."
        upgraded = recorded["versions"].get("shoestring") != versions().get("shoestring")
        for (name, fingerprint), old in zip(now.items(), before.values(), strict=True):
            if fingerprint != old:
                also = ", or this version of shoestring reads other files of it" if upgraded else ""
                return f"{name} has changed since the run began{also}."
        if context.config.data.encoding != self.config.data.encoding:
            return "The data may not give the tokens that the run began with, since --encoding has changed."
        if "tokens_digest" not in recorded and self._has_same_counts(context):
            return None
        cause = "this version of shoestring reads them differently" if upgraded else "the tokenizer or template changed"
        return f"The same files no longer give the tokens that the run began with: {cause}."

    def _has_same_counts(self, context: RunContext) -> bool:
        """Runs of version 0.2 recorded no hash of their tokens, only how many there were in all and in each step."""
        if context.corpus.train_tokens != self.recorded["train_tokens"]:
            return False
        for step, *sizes in self.step_sizes:
            batch = context.batches.batch_at(step - 1)
            if [batch.tokens, batch.scored_tokens] != sizes:
                return False
        held_out = self.recorded["before"] or {}
        scored_before = sorted(score["tokens"] for score in held_out.values())
        scored_now = sorted(rows.batch(0, len(rows)).scored_tokens for rows in context.held_out.values())
        return scored_before == scored_now or not self.checkpoint

    def check_resumable(self, folder: RunFolder, config: Config) -> None:
        if not self.checkpoint and folder.checkpoint_folders():
            raise UserError(
                f"No checkpoint of {folder.path} is whole. Restore one, or move checkpoints/ away to start over."
            )
        if not self.checkpoint and folder.model_folder.exists():
            raise UserError(f"{folder.path} kept no checkpoint to continue from. Start a new run with it as the model.")
        target = config.saving.stop_at_loss
        reached = self.checkpoint.eval_loss if self.checkpoint else None
        if self.recorded["finished"] and target and reached is not None and reached < target:
            raise UserError(
                f"{folder.path} has reached a held-out loss of {reached:.4f}. To go on, lower --stop-at-loss."
            )


def _step_sizes(folder: RunFolder) -> list[list[int]]:
    lines = [line for line in folder.metrics() if "scored_tokens" in line]
    return [[line["step"], line["tokens"], line["scored_tokens"]] for line in lines[:_COMPARED_STEPS]]


def with_changes(saved: Config, settings: Mapping[str, Any]) -> Config:
    """Returns a run's config with the settings that were given to `resume`."""
    given = {name: value for name, value in settings.items() if value is not None}
    # The choice that the run made stands for "auto".
    for name in ("precision", "compute"):
        if given.get(name) == "auto":
            del given[name]
    if settings.get("if_exists") == "resume":
        # A repeated `train` gives every setting, so one that it leaves out, such as a time limit, is lifted.
        learned = saved.flat(*LEARNING_SECTIONS)
        given |= {name: value for name, value in settings.items() if name not in learned}
    if "epochs" in given:
        given.setdefault("steps", None)
    return portable(saved.replace(**given))


def source_at(checkpoint: Checkpoint | None, config: Config, recorded: Mapping[str, Any]) -> ModelSource:
    """Returns the model to load: the checkpoint or, if this machine has none, the base model."""
    if checkpoint is None or not checkpoint.path.is_dir():
        pinned = config.model.model_copy(update={"revision": recorded["model_revision"]})
        source = find_model(config.job.model, pinned, recorded.get("guide_revision"))
    else:
        kept = config.model.model_dump(include={"router_loss", "trust_remote_code"})
        source = find_model(str(checkpoint.path), ModelConfig(**kept))
    if recorded.get("router_loss_follows_config") or source.settings.router_loss is not None:
        return source
    # A run of version 0.2 applied the balancing loss even where transformers would not, and goes on as it began.
    weight = getattr(source.config.get_text_config(), "router_aux_loss_coef", None)
    return replace(source, settings=source.settings.model_copy(update={"router_loss": weight}))


def reuse_saved_plan(estimate: PlanEstimate, saved_plan: dict[str, Any], saved_placement: MemoryConfig) -> PlanEstimate:
    """Keeps the saved plan while it fits and its kernels run here.

    Failing that, it keeps the size of the micro-batch, which dropout follows.
    """
    plan = Plan.from_saved(saved_plan)
    fresh = estimate.plan
    if any(getattr(plan, name) != getattr(fresh, name) for name in ("device", "replicas", "sharded", "stage_starts")):
        return estimate
    placement = estimate.placement
    budgets = {"gpu_memory", "host_memory"}
    same_settings = placement.model_dump(exclude=budgets) == saved_placement.model_dump(exclude=budgets)
    can_run = plan in kernel_options(estimate.workload, plan, estimate.hardware)
    if same_settings and can_run and replace(estimate, plan=plan).fits:
        return replace(estimate, plan=plan)
    same_rows = placement.model_copy(update={"micro_batch": placement.micro_batch or plan.micro_rows})
    similar = replace(estimate, plan=make_plan(estimate.workload, estimate.hardware, same_rows, plan.asked_compute))
    return similar if similar.fits else estimate
