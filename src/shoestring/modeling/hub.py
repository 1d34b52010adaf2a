"""Finds a model's files, in a local folder or at one commit of a Hub repository, and says in a line why a load failed.

A model that is in the cache keeps working when the Hub is out of reach.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import transformers
from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)

from shoestring.errors import UserError
from shoestring.terminal import note

Failures = type[Exception] | tuple[type[Exception], ...]


@contextmanager
def loading(what: str, origin: str, failures: Failures = (OSError, ValueError)) -> Iterator[None]:
    """Keeps transformers quiet, and turns `failures` into a short message.

    Code that only parses a user's files passes `Exception`, since a damaged one can fail in any way.
    """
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
    """Refuses a TensorFlow checkpoint, a GGUF file or a bare adapter, each with its own advice."""
    path = Path(name)
    inside = [file.name for file in path.iterdir()] if path.is_dir() else [path.name]
    has_torch = any(file.endswith((".safetensors", ".bin", ".pt")) for file in inside)
    is_prefix = Path(f"{name}.index").is_file()
    has_tensorflow = any(re.search(r"\.h5$|\.ckpt.*\.index$|^saved_model\.pb$", file) for file in inside)
    if is_prefix or (has_tensorflow and not has_torch):
        raise UserError(f"{name} is a TensorFlow checkpoint, and those are not supported. Convert it to PyTorch first.")
    if not has_torch and any(file.lower().endswith(".gguf") for file in inside):
        raise UserError(f"{name} is in the GGUF format, which is not supported. Name the model that it was made from.")
    if "adapter_config.json" in inside and "config.json" not in inside:
        raise UserError(f"{name} is an adapter, such as a LoRA. Merge it into its base model, and name the result.")


def commit_of(name: str, revision: str | None) -> str | None:
    """Returns what a branch or tag stands for, or did when the Hub was last in reach. A local path has none."""
    if Path(name).exists():
        return None
    try:
        return resolve_revision(name, revision=revision).resolved
    except HfHubHTTPError:  # A rate limit or a lapsed login should not lock anyone out of their own cache.
        with suppress(RevisionResolutionError):
            return resolve_revision(name, revision=revision, local_files_only=True).resolved
        raise


def list_files(name: str, commit: str | None) -> list[str]:
    """Returns the names of the model's files, without those in subfolders.

    If the Hub is out of reach and has never listed them, they are the files that its cache holds.
    """
    if Path(name).exists():
        return _files_in(Path(name))
    published = _published_files(name, commit)
    if published is not None:
        return sorted(file for file in published if "/" not in file)
    try:
        return _files_in(Path(snapshot_download(name, revision=commit, local_files_only=True)))
    except OSError:
        return []


def fetch_optional(name: str, commit: str | None, file: str) -> Path | None:
    """Returns a file that a model can do without, or None if it has none."""
    if file not in list_files(name, commit):
        return None
    try:
        return fetch(name, commit, file)
    except OSError:
        note(f"The Hub is out of reach, so {name} is used without its {file}.")
        return None


def fetch_required(name: str, commit: str | None, file: str) -> Path:
    path = fetch(name, commit, file)
    if not path:
        raise UserError(f"{name} is not whole: it has no {file}.")
    return path


def fetch(name: str, commit: str | None, *files: str) -> Path | None:
    """Returns the first of these files that the model has. A download that fails is an error, not a missing file."""
    if Path(name).exists():
        return next((Path(name, file) for file in files if Path(name, file).is_file()), None)
    # The cache is asked for all of them first, since offline nothing can say that an earlier one does not exist.
    for file in files:
        cached = try_to_load_from_cache(name, file, revision=commit)
        if isinstance(cached, str):
            return Path(cached)
    published = _published_files(name, commit)
    for file in files:
        if published is not None and file not in published:
            continue
        try:
            return Path(hf_hub_download(name, file, revision=commit))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # The Hub's client, its HTTP library and its storage have their own errors.
            raise OSError(f"{file} did not download: {error}") from error
    return None


def _files_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_file())


def _published_files(name: str, commit: str | None) -> set[str] | None:
    """Returns the Hub's list of the files at a commit, or None if it cannot be had. The Hub is asked only once."""
    with suppress(CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    try:
        # Any download puts the list into the cache. These files are tiny, and one that matched none would warn.
        with no_progress_bars():
            snapshot_download(name, revision=commit, allow_patterns=["config.json", ".gitattributes"])
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    except Exception:  # As in `fetch`, a failure can be of any type.
        return None


def _reason(error: Exception, what: str, origin: str) -> str:
    if isinstance(error.__cause__, GatedRepoError) or isinstance(error, GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run: hf auth login"
    if isinstance(error, RevisionNotFoundError):
        return "it has no branch, tag or commit of that name. Check --revision."
    if "trust_remote_code" in str(error):
        return "it needs Python code of its own. Add --trust-remote-code if you trust its authors."
    reason = _why_not_a_model(origin, error) if what == "model" else None
    if reason:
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
    address = re.match(r"https://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", origin)
    if address:
        return f"name it without the address, as {address[1]}"
    if isinstance(error, OSError | HFValidationError | RevisionResolutionError):
        return (
            "there is no such folder, and the Hub did not serve it. Check the name and the connection; "
            "for a private model run: hf auth login"
        )
    return None
