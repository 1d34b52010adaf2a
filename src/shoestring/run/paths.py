"""The settings that name files and folders. They may differ between machines, and change between sittings."""

import json
import math
from pathlib import Path
from typing import Any

from shoestring import atomic
from shoestring.config import Config
from shoestring.data import absolute
from shoestring.parallel.crew import ProcessGroups
from shoestring.run_folder import RunFolder

MODEL_PATHS = ("model", "tokenizer", "architecture", "guide")
DATA_PATHS = ("data", "eval_data", "test_data", "order", "chat_template")
PATHS = (*MODEL_PATHS, *DATA_PATHS, "disk_folder", "out")


def portable(config: Config) -> Config:
    """With local paths made absolute, so that the run can be resumed from any directory."""
    settings = config.flat()
    paths = {name: Path(settings[name]).expanduser() for name in (*MODEL_PATHS, "disk_folder") if settings[name]}
    local = {name: path.absolute() for name, path in paths.items() if path.exists()}  # the others are Hub ids
    return config.replace(**absolute(config.data, config.job.data), **local)


def remember_own_paths(config: Config, comm: ProcessGroups, folder: RunFolder) -> None:
    """config.yaml has the first worker's paths. A machine whose own differ notes them on its disk, for a resume."""
    own = {name: value for name, value in portable(config).flat().items() if name in PATHS and name != "out"}
    first, file = comm.broadcast_object(own), _paths_file(comm, folder)
    if comm.local_rank:
        return
    if differing := {name: value for name, value in own.items() if value != first[name]}:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(file, json.dumps(differing, indent=2))
    else:
        file.unlink(missing_ok=True)


def own_paths(comm: ProcessGroups, folder: RunFolder) -> dict[str, Any]:
    file = _paths_file(comm, folder)
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _paths_file(comm: ProcessGroups, folder: RunFolder) -> Path:
    """By machine, so that it is found again with another number of workers on each."""
    return folder.paths_file(math.ceil((comm.world.rank - comm.local_rank) / comm.local_size))
