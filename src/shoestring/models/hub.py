"""A model's files, in a local folder or at one commit of a Hub repository."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RevisionResolutionError,
)

from shoestring.models.failures import no_progress_bars
from shoestring.terminal import note


def commit_of(name: str, revision: str | None) -> str | None:
    """What a branch or tag stands for now, or did when the Hub was last in reach. A local path has none."""
    if Path(name).exists():
        return None
    try:
        return resolve_revision(name, revision=revision).resolved
    except HfHubHTTPError:  # a rate limit or a lapsed login should not lock anyone out of their own cache
        with suppress(RevisionResolutionError):
            return resolve_revision(name, revision=revision, local_files_only=True).resolved
        raise


def list_files(name: str, commit: str | None) -> list[str]:
    """The names of the model's files, without those in subfolders.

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
    """A file that a model can do without, or None if it has none."""
    if file not in list_files(name, commit):
        return None
    try:
        return fetch(name, commit, file)
    except OSError:
        note(f"The Hub is out of reach, so {name} is used without its {file}.")
        return None


def fetch(name: str, commit: str | None, *files: str) -> Path | None:
    """The first of these files that the model has. A download that fails is an error, not a missing file."""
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
        except Exception as error:  # the Hub's client, its HTTP library and its storage each have their own
            raise OSError(f"{file} did not download: {error}") from error
    return None


def _files_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if path.is_file())


def _published_files(name: str, commit: str | None) -> set[str] | None:
    """The Hub's list of the files at a commit, or None if it cannot be had. The Hub is asked only once."""
    with suppress(CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    try:
        # Any download puts the list into the cache. These files are tiny, and one that matched none would warn.
        with no_progress_bars():
            snapshot_download(name, revision=commit, allow_patterns=["config.json", ".gitattributes"])
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    except Exception:  # as in `fetch`, a failure can be of any type
        return None
