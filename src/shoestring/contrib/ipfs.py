"""ipfs:// sources through the user's own gateway: a file, a folder, or a corpus in Bittensor's layout."""

import json
import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import accumulate, chain, zip_longest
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


def ipfs_source(name: str, settings: DataConfig) -> DataSource:
    address = name.removeprefix("ipfs://").strip("/")
    if not _CID.fullmatch(address.partition("/")[0]) or ".." in address.split("/"):
        raise UserError(f"{name} is not an IPFS address. Write ipfs://CID or ipfs://CID/PATH.")
    with entry("ipfs", digest(address, settings.ipfs_limit)) as (folder, building):
        if not folder.exists():  # an address names its content, so a copy is never stale
            gateway = _gateway(settings)
            try:
                _fetch(gateway, address, building, settings.ipfs_limit)
            except (OSError, HTTPException, tarfile.TarError) as error:
                raise UserError(f"Cannot fetch {name} through the gateway {gateway}: {error}.") from None
            publish(building, folder)
    if (folder / "corpus.json").exists():
        hashes, listed = json.loads((folder / "corpus.json").read_text())
        files = [local_file(f"ipfs://{piece}", folder / "pieces" / piece) for piece in hashes]
        limited = "; see --ipfs-limit" if len(hashes) < listed else ""
        return DataSource(
            name, {"train": files}, notes=[f"Bittensor corpus: {len(hashes):,} of {listed:,} pieces{limited}"]
        )
    root = next((folder / "root").iterdir())
    if root.is_file():
        return DataSource(name, {"train": [local_file(name, root)]})
    return folder_source(name, root)


def _gateway(settings: DataConfig) -> str:
    announced = Path(os.environ.get("IPFS_PATH") or "~/.ipfs", "gateway").expanduser()  # a running kubo writes this
    gateway = settings.ipfs_gateway or os.environ.get("IPFS_GATEWAY") or (announced.is_file() and announced.read_text())
    if not gateway:
        raise UserError("ipfs:// needs a gateway. Start `ipfs daemon`, or name one with --ipfs-gateway URL.")
    gateway = gateway.split()[0].rstrip("/").removesuffix("/ipfs")
    # Asked as localhost, kubo redirects to CID.ipfs.localhost, which not every system resolves.
    return re.sub(r"//localhost(?=:|$)", "//127.0.0.1", gateway if "://" in gateway else f"http://{gateway}")


def _fetch(gateway: str, address: str, folder: Path, limit_bytes: int) -> None:
    left_bytes = limit_bytes
    too_large = UserError(f"ipfs://{address} is larger than {size(limit_bytes)}. Raise --ipfs-limit.")
    with _get(gateway, address, "?format=tar") as response, tarfile.open(fileobj=response, mode="r|") as archive:
        for member in archive:
            left_bytes -= member.size + tarfile.BLOCKSIZE
            if left_bytes < 0:
                raise too_large
            if member.isfile() or member.isdir():
                archive.extract(member, folder / "root", filter="data")
        response.read(2**16)  # raises if the gateway broke off between two files
    subsets = [_subset(path) for path in sorted((folder / "root").rglob("*")) if path.is_file()]
    if not any(subsets):
        return
    # Take from each subset in turn, so that a limit leaves a fair sample.
    listed = dict(filter(None, chain.from_iterable(zip_longest(*subsets))))
    room_bytes, chosen = left_bytes, []
    for piece, size_bytes in listed.items():
        if size_bytes <= room_bytes:
            room_bytes -= size_bytes
            chosen.append(piece)
    (folder / "pieces").mkdir()

    def fetch_piece(piece: str) -> int:
        with _get(gateway, piece) as response:
            size_bytes = (folder / "pieces" / piece).write_bytes(response.read(MAX_RECORD_CHARS))
            if response.read(1) or response.length:
                raise HTTPException(f"the piece {piece} was cut short, or is over {size(MAX_RECORD_CHARS)}")
        return size_bytes

    with ThreadPoolExecutor(8) as pool:
        if any(fetched > left_bytes for fetched in accumulate(pool.map(fetch_piece, chosen))):
            raise too_large  # its index understates the sizes
    shutil.rmtree(folder / "root")
    (folder / "corpus.json").write_text(json.dumps([chosen, len(listed)]))


def _get(gateway: str, address: str, query: str = "") -> Any:
    return urlopen(f"{gateway}/ipfs/{quote(address)}{query}", timeout=_TIMEOUT_SECONDS)


def _subset(path: Path) -> list[tuple[str, int]]:
    """The hash and size of each piece, if the file is a JSON array of {Name, Hash, Size}."""
    try:
        with path.open("rb") as stream:
            head = stream.read(1024)
            entries = json.loads(head + stream.read(4 * MAX_RECORD_CHARS)) if b'"Hash"' in head else []
        return [(item["Hash"], max(int(item["Size"]), 0)) for item in entries if _CID.fullmatch(item["Hash"])]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
