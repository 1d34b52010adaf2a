"""What a run writes down about itself, and how a resume is held to it."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Any

from shoestring.config import LEARNING_SECTIONS, Config, flag
from shoestring.errors import UserError
from shoestring.run.paths import DATA_PATHS
from shoestring.run.setup import Setup

# The data is held to its content, wherever it lies; the length may grow; the rest is not about learning.
_MAY_CHANGE = {*DATA_PATHS, "steps", "epochs", "encoding", "out", "ipfs_gateway", "trust_remote_code"}


def fixed_settings(config: Config) -> dict[str, Any]:
    """What decides what is learned, and what makes held-out losses comparable."""
    settings = config.flat(*LEARNING_SECTIONS) | {"eval_rows": config.saving.eval_rows}
    return {name: value for name, value in settings.items() if name not in _MAY_CHANGE}


def first_record(setup: Setup) -> dict[str, Any]:
    versions = {"python": python_version()}
    for package in ("shoestring", "torch", "transformers"):
        with suppress(PackageNotFoundError):  # run from a source tree
            versions[package] = version(package)
    return {
        "model_revision": setup.source.revision,
        "guide_revision": setup.source.guide and setup.source.guide.revision,
        "versions": versions,
        "git_commit": _git_commit(),
        "data_fingerprints": setup.corpus.fingerprints,
        "train_tokens": setup.corpus.train_tokens,
        "plan": None,
        "before": None,  # each source's held-out score at step 0
        "result_step": None,  # of the weights in model/
        "steps": None,  # that the last sitting set out to do
        "finished": False,
    }


def refuse_changed_settings(saved: Mapping[str, Any], config: Config) -> None:
    now = fixed_settings(config)
    changes = [
        f"{flag(name)} was {was} and is now {now[name]}" for name, was in saved.items() if now.get(name, was) != was
    ]
    if changes:
        raise UserError(
            f"A resumed run must learn what it began with, but {'; '.join(changes)}. "
            "For that, start a new run with this one as its model."
        )


def refuse_changed_data(recorded: Mapping[str, Any], setup: Setup) -> None:
    before, now = recorded["data_fingerprints"], setup.corpus.fingerprints
    if len(before) != len(now):
        raise UserError(f"This run began with {', '.join(before)}, and is now given {', '.join(now)}.")
    for (name, fingerprint), old in zip(now.items(), before.values(), strict=True):
        if fingerprint != old:
            raise UserError(f"{name} has changed since the run began. Put it back as it was, or start a new run.")
    if setup.corpus.train_tokens != recorded["train_tokens"]:
        raise UserError(
            "The data no longer gives the tokens that the run began with: the tokenizer or its template changed."
        )


def _git_commit() -> str | None:
    """Of the directory that the run was started in."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True).stdout.strip()
    return None
