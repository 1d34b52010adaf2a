"""TensorBoard and Weights & Biases. Each continues the same run after a resume."""

import io
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from shoestring import atomic


class TensorBoard:
    def __init__(self, run: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then drop what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=steps_done + bool(steps_done), flush_secs=10)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def log_text(self, step: int, name: str, text: str) -> None:
        self._writer.add_text(name, indent(text, "    "), step)  # it is read as Markdown, so make it a code block
        self._writer.flush()

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self._writer.add_image(name, _pixels(png), step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        self._writer.close()


class WandB:
    def __init__(self, run: Path, project: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = run / "wandb" / "run-id"
        if not id_file.exists():
            id_file.parent.mkdir(exist_ok=True)
            atomic.write_text(id_file, secrets.token_hex(6))
        self._table, self._image = wandb.Table, wandb.Image
        self._run = wandb.init(
            project=project,
            name=run.resolve().name,
            id=id_file.read_text(),
            resume="allow",
            dir=run,
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True),
        )
        # W&B's own step cannot go back, as a resume from an earlier checkpoint does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def log_text(self, step: int, name: str, text: str) -> None:
        self._run.log({"step": step, name: self._table(columns=[name], data=[[part] for part in text.split("\n\n")])})

    def log_picture(self, step: int, name: str, png: bytes) -> None:
        self._run.log({"step": step, name: self._image(_pixels(png))})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _pixels(png: bytes) -> np.ndarray:
    from matplotlib.image import imread

    return (255 * imread(io.BytesIO(png))[..., :3]).round().astype(np.uint8)
