"""Changing a plan: for a resume, and when it has failed on the real machine.

Where a saved run stands, what a resume asks of it, and whether it can go on.

What a run writes down about itself, and how a resume is held to it.

The settings that name files and folders. They may differ between machines, and change between sittings.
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


def portable(config: Config) -> Config:
    """With local paths made absolute, so that the run can be resumed from any directory."""
    settings = config.flat()
    paths = {name: Path(settings[name]).expanduser() for name in (*MODEL_PATHS, "disk_folder") if settings[name]}
    local = {name: path.absolute() for name, path in paths.items() if path.exists()}  # the others are Hub ids
    return config.replace(**absolute(config.data, config.job.data), **local)


def remember_own_paths(config: Config, comm: ProcessGroups, folder: RunFolder) -> None:
    """config.yaml has the first worker's paths. A machine whose own differ notes them on its disk, for a resume."""
    own = {name: value for name, value in portable(config).flat().items() if name in PATHS and name != "out"}
    first, file = comm.broadcast_object(own), _paths_file(comm, folder)
    if comm.local_rank:
        return
    if differing := {name: value for name, value in own.items() if value != first[name]}:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(file, json.dumps(differing, indent=2))
    else:
        file.unlink(missing_ok=True)


def own_paths(comm: ProcessGroups, folder: RunFolder) -> dict[str, Any]:
    file = _paths_file(comm, folder)
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _paths_file(comm: ProcessGroups, folder: RunFolder) -> Path:
    """By machine, so that it is found again with another number of workers on each."""
    return folder.paths_file(math.ceil((comm.world.rank - comm.local_rank) / comm.local_size))


# The data is held to its content, wherever it lies; the length may grow; the rest is not about learning.
_MAY_CHANGE = {*DATA_PATHS, "steps", "epochs", "encoding", "out", "ipfs_gateway", "trust_remote_code"}
# By default these follow from the data, the model or the machine.
_SETTLED_BY_THE_RUN = ("steps", "seq_len", "batch_tokens", "lr", "warmup", "precision", "compute")


def fixed_settings(config: Config) -> dict[str, Any]:
    """What decides what is learned, and what makes held-out losses comparable."""
    settings = config.flat(*LEARNING_SECTIONS) | {"eval_rows": config.saving.eval_rows}
    return {name: value for name, value in settings.items() if name not in _MAY_CHANGE}


def versions() -> dict[str, str]:
    found = {"python": python_version()}
    for package in ("shoestring", "torch", "transformers"):
        with suppress(PackageNotFoundError):  # run from a source tree
            found[package] = version(package)
    return found


def first_record(asked: Config, setup: RunContext) -> dict[str, Any]:
    return {
        "model_revision": setup.source.revision,
        "guide_revision": setup.source.guide and setup.source.guide.revision,
        "versions": versions(),
        "git_commit": _git_commit(),
        **data_record(setup),
        DEFAULTS_KEY: settled_defaults(asked, setup.config),
        "router_loss_follows_config": True,
        "plan": None,
        "before": None,  # each source's held-out score at step 0
        "result_step": None,  # at which model/ was written; "model_step" says whose weights it holds
        "steps": None,  # that the last sitting set out to do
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


def data_record(setup: RunContext) -> dict[str, Any]:
    corpus = setup.corpus
    return {
        "data_fingerprints": corpus.fingerprints,
        "train_tokens": corpus.train_tokens,
        "tokens_digest": corpus.tokens_digest,
    }


def settled_defaults(asked: Config, settled: Config) -> dict[str, Any]:
    """The settings that the user left open, with the values that the run gave them."""
    given, values = asked.flat(), settled.flat()
    return {name: values[name] for name in _SETTLED_BY_THE_RUN if given[name] in (None, "auto")}


def _git_commit() -> str | None:
    """Of the directory that the run was started in."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    return None


_COMPARED_STEPS = 200
_SETTLED_ONCE = (("precision", "auto"), ("compute", "auto"))  # the run's own choice stands for "auto"


@dataclass(frozen=True)
class SavedRun:
    config: Config
    recorded: dict[str, Any]
    checkpoint: Checkpoint | None  # the newest whole one
    step_sizes: list[list[int]]  # for the first steps: the step, its tokens, and how many of them were scored

    @classmethod
    def read(cls, folder: RunFolder, comm: ProcessGroups) -> Self:
        """Every worker calls it, since only the first need have the folder."""
        found = None
        with comm.raise_on_all_ranks():
            if comm.is_main:
                recorded, newest = folder.recorded(), folder.newest_intact()
                recorded["finished"] &= folder.model_folder.is_dir()
                found = folder.config().flat(), recorded, newest and newest.manifest, _step_sizes(folder)
        settings, recorded, manifest, step_sizes = comm.broadcast_object(found)
        checkpoint = manifest and Checkpoint(folder.checkpoint_path(manifest["step"]), manifest)
        return cls(Config.load(**settings), recorded, checkpoint, step_sizes)

    @property
    def steps_done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def satisfies(self, config: Config) -> bool:
        """Finished, and asked for nothing more."""
        recorded = self.recorded
        ran_to_the_end = recorded["result_step"] == recorded["steps"]
        same_target = config.saving.stop_at_loss == self.config.saving.stop_at_loss
        return recorded["finished"] and (ran_to_the_end or same_target) and config.learning.steps == recorded["steps"]

    def check_same_settings(self, config: Config) -> None:
        check_same_settings(fixed_settings(self.config), config)
        if self.checkpoint:  # config.yaml itself may have been edited
            check_same_settings(self.checkpoint.manifest["settings"], config)

    def data_change(self, setup: RunContext) -> str | None:
        """Says how the data differs from what the run began with, if it does."""
        corpus, recorded = setup.corpus, self.recorded
        if recorded.get("tokens_digest") == corpus.tokens_digest:
            return None
        before, now = recorded["data_fingerprints"], corpus.fingerprints
        if len(before) != len(now):
            return f"This run began with {', '.join(before)}, and is now given {', '.join(now)}."
        upgraded = recorded["versions"].get("shoestring") != versions().get("shoestring")
        for (name, fingerprint), old in zip(now.items(), before.values(), strict=True):
            if fingerprint != old:
                also = ", or this version of shoestring reads other files of it" if upgraded else ""
                return f"{name} has changed since the run began{also}."
        if setup.config.data.encoding != self.config.data.encoding:
            return "The data may not give the tokens that the run began with, since --encoding has changed."
        if "tokens_digest" not in recorded and self._has_same_counts(setup):
            return None
        cause = "this version of shoestring reads them differently" if upgraded else "the tokenizer or template changed"
        return f"The same files no longer give the tokens that the run began with: {cause}."

    def _has_same_counts(self, setup: RunContext) -> bool:
        """Runs of version 0.2 recorded no hash of their tokens, only how many there were in all and in each step."""
        if setup.corpus.train_tokens != self.recorded["train_tokens"]:
            return False
        for step, *sizes in self.step_sizes:
            batch = setup.batches.batch_at(step - 1)
            if [batch.tokens, batch.scored_tokens] != sizes:
                return False
        held_out = self.recorded["before"] or {}
        scored_before = sorted(score["tokens"] for score in held_out.values())
        scored_now = sorted(rows.batch(0, len(rows)).scored_tokens for rows in setup.held_out.values())
        return scored_before == scored_now or not self.checkpoint

    def check_resumable(self, folder: RunFolder, config: Config) -> None:
        if not self.checkpoint and folder.checkpoint_folders():
            raise UserError(
                f"No checkpoint of {folder.path} is whole. Restore one, or move checkpoints/ away to start over."
            )
        if not self.checkpoint and folder.model_folder.exists():
            raise UserError(f"{folder.path} kept no checkpoint to continue from. Start a new run with it as the model.")
        target, reached = config.saving.stop_at_loss, self.checkpoint.eval_loss if self.checkpoint else None
        if self.recorded["finished"] and target and reached is not None and reached < target:
            raise UserError(
                f"{folder.path} has reached a held-out loss of {reached:.4f}. To go on, lower --stop-at-loss."
            )


def _step_sizes(folder: RunFolder) -> list[list[int]]:
    lines = [line for line in folder.metrics() if "scored_tokens" in line]
    return [[line["step"], line["tokens"], line["scored_tokens"]] for line in lines[:_COMPARED_STEPS]]


def with_changes(saved: Config, settings: Mapping[str, Any]) -> Config:
    given = {
        name: value for name, value in settings.items() if value is not None and (name, value) not in _SETTLED_ONCE
    }
    if settings.get("if_exists") == "resume":
        # A repeated `train` gives every setting, so one that it leaves out, such as a time limit, is lifted.
        learned = saved.flat(*LEARNING_SECTIONS)
        given |= {name: value for name, value in settings.items() if name not in learned}
    if "epochs" in given:
        given.setdefault("steps", None)
    return portable(saved.replace(**given))


def source_at(checkpoint: Checkpoint | None, config: Config, recorded: Mapping[str, Any]) -> ModelSource:
    """The checkpoint or, where there is none or this machine does not have it, the base model."""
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
    placement, budgets = estimate.placement, {"gpu_memory", "host_memory"}
    same_wishes = placement.model_dump(exclude=budgets) == saved_placement.model_dump(exclude=budgets)
    can_run = plan in kernel_options(estimate.workload, plan, estimate.hardware)
    if same_wishes and can_run and replace(estimate, plan=plan).fits:
        return replace(estimate, plan=plan)
    same_rows = placement.model_copy(update={"micro_batch": placement.micro_batch or plan.micro_rows})
    similar = replace(estimate, plan=make_plan(estimate.workload, estimate.hardware, same_rows, plan.asked_compute))
    return similar if similar.fits else estimate
