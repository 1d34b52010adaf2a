"""Reads ipfs:// sources through the user's own gateway: a file, a folder, or a corpus in Bittensor's layout.

A Bittensor corpus is a folder of subsets. Each subset is a JSON array of {Name, Hash, Size}, which lists its pieces.
"""

import json
import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import urlopen

from shoestring.config.settings import DataConfig
from shoestring.data.cache import digest, entry, publish
from shoestring.data.records import MAX_RECORD_CHARS
from shoestring.data.sources import DataSource, folder_source, local_file
from shoestring.errors import UserError
from shoestring.terminal import size

_CID = re.compile(r"[A-Za-z0-9]{8,}")
_TIMEOUT_SECONDS = 120
_PARALLEL_FETCHES = 8


def ipfs_source(name: str, settings: DataConfig) -> DataSource:
    address = name.removeprefix("ipfs://").strip("/")
    cid, *path_parts = address.split("/")
    if not _CID.fullmatch(cid) or ".." in path_parts:
        raise UserError(f"{name} is not an IPFS address. Write ipfs://CID or ipfs://CID/PATH.")

    with entry("ipfs", digest(address, settings.ipfs_limit)) as (folder, partial):
        if not folder.exists():  # An address names its content, so a copy is never stale.
            gateway = _gateway(settings)
            try:
                _fetch(gateway, address, partial, settings.ipfs_limit)
            except (OSError, HTTPException, tarfile.TarError) as error:
                raise UserError(f"Cannot fetch {name} through the gateway {gateway}: {error}.") from None
            publish(partial, folder)

    if (folder / "corpus.json").exists():
        pieces, listed_count = json.loads((folder / "corpus.json").read_text())
        files = [local_file(f"ipfs://{piece}", folder / "pieces" / piece) for piece in pieces]
        note = f"Bittensor corpus: {len(pieces):,} of {listed_count:,} pieces"
        if len(pieces) < listed_count:
            note += "; see --ipfs-limit"
        return DataSource(name, {"train": files}, notes=[note])
    root = next((folder / "root").iterdir())
    if root.is_file():
        return DataSource(name, {"train": [local_file(name, root)]})
    return folder_source(name, root)


def _gateway(settings: DataConfig) -> str:
    gateway = settings.ipfs_gateway or os.environ.get("IPFS_GATEWAY")
    kubo_file = Path(os.environ.get("IPFS_PATH") or "~/.ipfs", "gateway").expanduser()  # A running kubo writes this.
    if not gateway and kubo_file.is_file():
        gateway = kubo_file.read_text()
    if not gateway:
        raise UserError("ipfs:// needs a gateway. Start `ipfs daemon`, or name one with --ipfs-gateway URL.")

    gateway = gateway.split()[0].rstrip("/").removesuffix("/ipfs")
    if "://" not in gateway:
        gateway = f"http://{gateway}"
    # Asked as localhost, kubo redirects to CID.ipfs.localhost, which not every system resolves.
    return re.sub(r"//localhost(?=:|$)", "//127.0.0.1", gateway)


def _fetch(gateway: str, address: str, folder: Path, limit_bytes: int) -> None:
    """Saves what the address names in `folder`: as root/, or else as pieces/ and corpus.json for a Bittensor corpus."""
    too_large = UserError(f"ipfs://{address} is larger than {size(limit_bytes)}. Raise --ipfs-limit.")
    left_bytes = limit_bytes
    with _get(gateway, address, "?format=tar") as response, tarfile.open(fileobj=response, mode="r|") as archive:
        for member in archive:
            left_bytes -= member.size + tarfile.BLOCKSIZE
            if left_bytes < 0:
                raise too_large
            if member.isfile() or member.isdir():
                archive.extract(member, folder / "root", filter="data")
        response.read(2**16)  # This raises if the gateway broke off between two files.

    subsets = [_read_subset(path) for path in sorted((folder / "root").rglob("*")) if path.is_file()]
    if not any(subsets):
        return
    listed_bytes = _interleave(subsets)
    pieces = _pieces_that_fit(listed_bytes, left_bytes)
    (folder / "pieces").mkdir()
    with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
        for piece_bytes in pool.map(lambda piece: _fetch_piece(gateway, piece, folder / "pieces"), pieces):
            left_bytes -= piece_bytes
            if left_bytes < 0:  # The subsets understate the sizes.
                pool.shutdown(cancel_futures=True)
                raise too_large
    shutil.rmtree(folder / "root")
    (folder / "corpus.json").write_text(json.dumps([pieces, len(listed_bytes)]))


def _read_subset(path: Path) -> list[tuple[str, int]]:
    """Returns the hash and the size of each piece that the file lists, or nothing if it is no subset."""
    try:
        with path.open("rb") as stream:
            head = stream.read(1024)
            if b'"Hash"' not in head:
                return []
            items = json.loads(head + stream.read(4 * MAX_RECORD_CHARS))
        return [(item["Hash"], max(int(item["Size"]), 0)) for item in items if _CID.fullmatch(item["Hash"])]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []


def _interleave(subsets: list[list[tuple[str, int]]]) -> dict[str, int]:
    """Returns each piece's size, taking from the subsets in turn so that a limit leaves a fair sample."""
    sizes: dict[str, int] = {}
    for one_of_each in zip_longest(*subsets):
        sizes.update(piece for piece in one_of_each if piece is not None)
    return sizes


def _pieces_that_fit(sizes: dict[str, int], room_bytes: int) -> list[str]:
    pieces = []
    for piece, size_bytes in sizes.items():
        if size_bytes <= room_bytes:
            room_bytes -= size_bytes
            pieces.append(piece)
    return pieces


def _fetch_piece(gateway: str, piece: str, folder: Path) -> int:
    with _get(gateway, piece) as response:
        size_bytes = (folder / piece).write_bytes(response.read(MAX_RECORD_CHARS))
        if response.read(1) or response.length:
            raise HTTPException(f"the piece {piece} was cut short, or is over {size(MAX_RECORD_CHARS)}")
    return size_bytes


def _get(gateway: str, address: str, query: str = "") -> Any:
    return urlopen(f"{gateway}/ipfs/{quote(address)}{query}", timeout=_TIMEOUT_SECONDS)
