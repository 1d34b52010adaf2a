"""A model's files, in a local folder or at one commit of a Hub repository."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, resolve_revision, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RevisionResolutionError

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


def fetch_optional(name: str, commit: str | None, file: str) -> Path | None:
    """Offline, a file that is not in the cache counts as one that the model lacks."""
    try:
        return fetch(name, commit, file)
    except OSError:
        if not is_offline_mode():
            note(f"The Hub is out of reach, so {name} is used without any {file} that it has there.")
        return None


def fetch(name: str, commit: str | None, *files: str) -> Path | None:
    """The first of these files that the model has. A download that fails is an error, not a missing file."""
    if Path(name).exists():
        return next((Path(name, file) for file in files if Path(name, file).is_file()), None)
    # The cache is asked for all of them first, since offline nothing can say that an earlier one does not exist.
    cached = {file: try_to_load_from_cache(name, file, revision=commit) for file in files}
    if found := [path for path in cached.values() if isinstance(path, str)]:
        return Path(found[0])
    for file in files:
        try:
            if cached[file] is None:  # otherwise it is known to be missing
                return Path(hf_hub_download(name, file, revision=commit))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the Hub's client, its HTTP library and its storage each have their own
            raise OSError(f"{file} did not download: {error}") from error
    return None
