"""What a run writes down about itself, and how a resume is held to it."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

from shoestring.config import LEARNING_SECTIONS, Config, flag
from shoestring.config.file import DEFAULTS_KEY
from shoestring.errors import UserError
from shoestring.run.paths import DATA_PATHS
from shoestring.run.setup import RunContext

# The data is held to its content, wherever it lies; the length may grow; the rest is not about learning.
_MAY_CHANGE = {*DATA_PATHS, "steps", "epochs", "encoding", "out", "ipfs_gateway", "trust_remote_code"}
_FOLLOW_THE_DATA_AND_MODEL = ("steps", "seq_len", "batch_tokens", "lr", "warmup")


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
    return {name: values[name] for name in _FOLLOW_THE_DATA_AND_MODEL if given[name] is None}


def _git_commit() -> str | None:
    """Of the directory that the run was started in."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    return None
