"""Uploading a model folder to the Hub, into a private repository unless a public one is asked for."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from shoestring.errors import ShoestringError, UserError
from shoestring.models.tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES
from shoestring.terminal import note

# Those of an older push would be loaded instead of the new ones, or beside them.
_REPLACED_FILES = ["model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*"]


def open_repository(name: str, public: bool) -> str:
    """Creates it if need be, and returns its full name."""
    with _hub_errors(UserError, f"Cannot push to {name}", "Check the name, and log in with: hf auth login"):
        full_name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = HfApi().model_info(full_name).private
    if not (is_private or public):
        raise UserError(f"{full_name} exists and is public. Add --public to publish the model there, or name another.")
    return full_name


def push(folder: Path, name: str, public: bool) -> str:
    """Returns the repository's address."""
    name, api = open_repository(name, public), HfApi()
    retry = f"The folder is whole. Try again with: {shlex.join(['hf', 'upload', name, os.fspath(folder)])}"
    with _hub_errors(ShoestringError, f"Could not push to {name}", retry):
        api.upload_folder(repo_id=name, folder_path=folder, delete_patterns=_REPLACED_FILES)
        if public and api.model_info(name).private:
            note(f"{name} was private already, and stays so until you change that in its settings.")
    return f"{api.endpoint}/{name}"


@contextmanager
def _hub_errors(kind: type[ShoestringError], what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client, its HTTP library and its storage each have their own
        raise kind(f"{what}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. {remedy}") from error
