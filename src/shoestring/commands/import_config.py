"""shoestring import: another trainer's config in, ours out. Imports no torch."""

from pathlib import Path
from typing import Any

import yaml

from shoestring.config import Config, Name
from shoestring.contrib.importers import Imported, convert
from shoestring.terminal import note, show


def import_config(file: Name, **settings: Any) -> Imported:
    """`settings` of the result is ready for `train`. Pass `seq_len` and `workers` where the file leaves them open."""
    return convert(Path(file), Config.load(**settings))


def display(result: Imported, _as_json: bool = False) -> None:
    note(f"Read as a {result.trainer} config.")
    width = max(map(len, result.verdicts))
    for key, verdict in result.verdicts.items():
        note(f"{key:{width}}  {verdict}")
    for line in result.added:
        note(f"Added {line}")
    note("Save the settings to a file, then: shoestring train MODEL DATA --out RUN --config FILE")
    show(yaml.safe_dump(result.settings, sort_keys=False), end="")
