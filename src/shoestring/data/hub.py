"""Hub datasets and local folders in their layout. `datasets` only lists the files: its readers would rewrite cells."""

import json
import re
from pathlib import Path

from shoestring.data.files import format_of
from shoestring.data.layouts import listing
from shoestring.data.remote import remote_file
from shoestring.data.sources import DataSource, File, local_file
from shoestring.data.splits import SPLIT_OF, Split
from shoestring.errors import UserError, import_extra

_CARD_WITH_CONFIGS = re.compile(rb"\A(?:\xef\xbb\xbf)?---\r?\n(?:(?!---).*\n)*?configs:")


def is_dataset(name: str) -> bool:
    """Whether `name` is NAME[:CONFIG[:SPLIT]]. What looks like a mistyped path is never sent to the Hub."""
    base = _parts(name)[0]
    folder = Path(base).expanduser()
    if folder.is_dir():
        card = folder / "README.md"
        return base != name or bool(_saved(folder) or (card.is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes())))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base)) and not format_of(base) and not folder.parent.exists()


def dataset_source(name: str) -> DataSource:
    base, config, split = _parts(name)
    folder = Path(base).expanduser()
    listed = _saved(folder) or _listed(str(folder.absolute()) if folder.is_dir() else base, config)

    def files(own_split: str) -> list[File]:
        return [
            remote_file(f"{name}/{url.rpartition('/')[2]}", url) if "://" in url else local_file(url, Path(url))
            for url in listed[own_split]
        ]

    trained = split or (next(iter(listed)) if len(listed) == 1 else "train")
    if trained not in listed:
        raise UserError(f"{base} has no split {trained}. Write {base}:{config}:SPLIT, with: {listing([*listed], 20)}.")
    splits: dict[Split, list[File]] = {"train": files(trained)}
    if not split:
        splits |= {SPLIT_OF[own]: files(own) for own in listed if own != trained and own in SPLIT_OF}
    return DataSource(name, splits, split_notes=[f"its split {trained}, of: {listing([*listed], 10)}"])


def _parts(name: str) -> tuple[str, str, str]:
    base, config, split = (*name.split(":", 2), "", "")[:3]
    return (name, "", "") if Path(name).expanduser().exists() else (base, config, split)


def _saved(folder: Path) -> dict[str, list[str]]:
    """The files of each split, in a folder that `save_to_disk` wrote."""
    if (folder / "dataset_dict.json").is_file():
        inner = {split: folder / split for split in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]}
    else:
        inner = {"train": folder} if (folder / "state.json").is_file() and any(folder.glob("data-*.arrow")) else {}
    return {split: sorted(map(str, path.glob("data-*.arrow"))) for split, path in inner.items()}


def _listed(base: str, config: str) -> dict[str, list[str]]:
    datasets = import_extra("datasets")
    try:
        builder = datasets.load_dataset_builder(base, config or None)
    except Exception as error:  # the library has no common base for its failures
        reason = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
        found = "Cannot load" if Path(base).is_dir() else f"There is no file or folder {base}, and cannot load"
        raise UserError(f"{found} the dataset {base}: {reason}. A config is named as {base}:CONFIG.") from None
    return {str(split): list(urls) for split, urls in builder.config.data_files.items()}
