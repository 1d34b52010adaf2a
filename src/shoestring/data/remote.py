"""Files behind fsspec URLs, copied into the cache and then read like local ones."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from shoestring.data.cache_folder import digest, entry
from shoestring.data.listing import Tree
from shoestring.data.sources import WILDCARD, DataSource, File, listed_source, local_file
from shoestring.errors import ShoestringError, UserError

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_WEB = ("http://", "https://")
_SILENCE_SECONDS = 120


def url_source(name: str) -> DataSource:
    with _reaching(name):
        system, path = _open(name)
        if name.startswith(_WEB):  # a web page is not a folder, and "?" starts a query
            return DataSource(name, {"train": [remote_file(re.split(r"[?#]", name)[0], name)]})
        scheme = name.partition("://")[0]

        def file(found: str) -> File:
            return remote_file(f"{scheme}://{found}", name, (system, found))

        if WILDCARD.search(path):
            if not (matches := sorted(filter(system.isfile, system.glob(path)))):
                raise FileNotFoundError
            root = WILDCARD.split(path)[0].rpartition("/")[0]
            matched = {found.removeprefix(root).lstrip("/"): found for found in matches}
            tree = Tree(lambda inner: () if inner in matched else _names_in(system, posixpath.join(root, inner)))
            files = [file(found) for inner, found in matched.items() if tree.admits(inner, path.split("/"))]
            return DataSource(name, {"train": files}, tree.left_out)
        if not system.isdir(path):
            return DataSource(name, {"train": [file(path)]})
        inners = {found.removeprefix(path).lstrip("/"): found for found in system.find(path)}
        tree = Tree.of_files(inners)
        return listed_source(name, list(filter(tree.admits, inners)), tree, lambda inner: file(inners[inner]))


def _names_in(system: Any, folder: str) -> set[str]:
    return {posixpath.basename(found.rstrip("/")) for found in system.ls(folder.rstrip("/"), detail=False)}


def remote_file(name: str, url: str, opened: tuple[Any, str] | None = None) -> File:
    with _reaching(name):
        system, path = opened or _open(url)
        facts = system.info(path)
    if blob := facts.get("blob_id"):  # the Hub gives a content hash, so the download can wait until it is needed
        return File(name, blob, partial(_download, name, system, path, digest(blob), True), is_remote=True)
    version = [facts[key] for key in _VERSION_KEYS if facts.get(key)]
    return local_file(name, _download(name, system, path, digest(url, path, version, facts.get("size")), bool(version)))


def _download(name: str, system: Any, path: str, key: str, is_versioned: bool) -> Path:
    """Fetched again unless the server vouches that it is the version in the cache."""
    with entry("downloads", key) as (copy, building):
        if not (is_versioned and copy.exists()):
            with _reaching(name):
                system.get_file(path, str(building / "file"))
            (building / "file").replace(copy)
    return copy


def _open(url: str) -> tuple[Any, str]:
    import aiohttp
    import fsspec

    # Left alone, aiohttp ignores $HTTPS_PROXY and ends any download after five minutes.
    patience = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    web = {"client_kwargs": {"timeout": patience, "trust_env": True}}
    return fsspec.url_to_fs(url, **(web if url.startswith(_WEB) else {}))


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
