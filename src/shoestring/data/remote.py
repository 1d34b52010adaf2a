"""Files behind fsspec URLs, copied into the cache and then read like local ones."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shoestring.data.cache import digest, entry
from shoestring.data.sources import File, Source, listed_source, local_file
from shoestring.errors import ShoestringError, UserError

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


def url_source(name: str) -> Source:
    with _reaching(name):
        system, path = _open(name)
        if name.startswith(("http://", "https://")):  # a web page is not a folder, and "?" starts a query
            return Source(name, {"train": [remote_file(re.split(r"[?#]", name)[0], name)]})
        if re.search(r"[*?[]", path):
            urls = [system.unstrip_protocol(match) for match in sorted(system.glob(path)) if system.isfile(match)]
            if not urls:
                raise FileNotFoundError
            return Source(name, {"train": [remote_file(url, url) for url in urls]})
        if not system.isdir(path):
            return Source(name, {"train": [remote_file(name, name)]})
        folder = name.rstrip("/")
        inners = [found.removeprefix(path).lstrip("/") for found in system.find(path)]
        return listed_source(name, inners, lambda inner: remote_file(f"{folder}/{inner}", f"{folder}/{inner}"))


def remote_file(name: str, url: str) -> File:
    with _reaching(name):
        system, path = _open(url)
        facts = system.info(path)
    if blob := facts.get("blob_id"):  # the Hub gives a content hash, so the download can wait until it is needed
        return File(name, blob, partial(_download, name, url, blob), is_remote=True)
    version = [facts[key] for key in _VERSION_KEYS if facts.get(key)]
    return local_file(name, _download(name, url, digest(version, facts.get("size")) if version else None))


def _download(name: str, url: str, version: str | None) -> Path:
    """Fetched again unless the server vouches that it is the version in the cache."""
    with entry("downloads", digest(url, version)) as (folder, building):
        if version is None or not (folder / "file").exists():
            with _reaching(name):
                system, path = _open(url)
                system.get_file(path, str(building / "file"))
            folder.mkdir(exist_ok=True)
            (building / "file").replace(folder / "file")
    return folder / "file"


def _open(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.url_to_fs(url)


@contextmanager
def _reaching(name: str) -> Iterator[None]:
    try:
        yield
    except ShoestringError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"Cannot find {name}{f': {error.__cause__}' if error.__cause__ else ''}.") from None
    except Exception as error:  # each kind of file system has failures of its own
        raise UserError(f"Cannot fetch {name}: {error}") from None
