"""Keeping transformers quiet while a model loads, and saying in one line why one did not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError, RevisionResolutionError

from shoestring.errors import UserError

Failures = type[Exception] | tuple[type[Exception], ...]


@contextmanager
def loading(what: str, origin: str, failures: Failures = (OSError, ValueError)) -> Iterator[None]:
    """Code that only parses a user's files passes `Exception`, since a damaged one can fail in any way."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except failures as error:
        raise UserError(f"Cannot load the {what} {origin}: {_reason(error, what, origin)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def check_format(name: str) -> None:
    path = Path(name)
    inside = [file.name for file in path.iterdir()] if path.is_dir() else [path.name]
    has_torch = any(file.endswith((".safetensors", ".bin", ".pt")) for file in inside)
    is_prefix = Path(f"{name}.index").is_file()
    if is_prefix or (not has_torch and any(re.search(r"\.h5$|\.ckpt.*\.index$|^saved_model\.pb$", n) for n in inside)):
        raise UserError(f"{name} is a TensorFlow checkpoint, and those are not supported. Convert it to PyTorch first.")
    if not has_torch and any(file.lower().endswith(".gguf") for file in inside):
        raise UserError(f"{name} is in the GGUF format, which is not supported. Name the model that it was made from.")
    if "adapter_config.json" in inside and "config.json" not in inside:
        raise UserError(f"{name} is an adapter, such as a LoRA. Merge it into its base model, and name the result.")


def _reason(error: Exception, what: str, origin: str) -> str:
    if isinstance(error.__cause__, GatedRepoError) or isinstance(error, GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run: hf auth login"
    if isinstance(error, RevisionNotFoundError):
        return "it has no branch, tag or commit of that name. Check --revision."
    if "trust_remote_code" in str(error):
        return "it needs Python code of its own. Add --trust-remote-code if you trust its authors."
    if what == "model" and (reason := _why_not_a_model(origin, error)):
        return reason
    text = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    first_line = re.sub(r":\s*\n\s*", ": ", text.strip()).partition("\n")[0].rstrip(".")
    if what == "tokenizer":
        return f"{first_line}. Name another with --tokenizer."
    return f"{first_line}."


def _why_not_a_model(origin: str, error: Exception) -> str | None:
    path = Path(origin)
    if path.is_dir():
        return None if (path / "config.json").exists() else "the folder has no config.json."
    if path.is_file():
        return None if path.suffix == ".json" else "it is a file. Name the folder that holds the model's config.json."
    if address := re.match(r"https://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", origin):
        return f"name it without the address, as {address[1]}"
    if isinstance(error, OSError | HFValidationError | RevisionResolutionError):
        return (
            "there is no such folder, and the Hub did not serve it. Check the name and the connection; "
            "for a private model run: hf auth login"
        )
    return None
