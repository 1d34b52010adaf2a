"""Full-parameter fine-tuning of language models on the hardware that people have."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from shoestring.errors import ShoestringError, UserError

if TYPE_CHECKING:
    from shoestring.commands.chat import chat
    from shoestring.commands.eval import eval
    from shoestring.commands.generate import generate
    from shoestring.commands.import_config import import_config
    from shoestring.commands.plan import plan
    from shoestring.commands.preview import preview
    from shoestring.commands.resume import resume
    from shoestring.commands.train import train
    from shoestring.exporting import export

# Before torch loads. Its threads otherwise spin for so long that training all but stops when another program is busy.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

__all__ = [
    "ShoestringError",
    "UserError",
    "chat",
    "eval",
    "export",
    "generate",
    "import_config",
    "plan",
    "preview",
    "resume",
    "train",
]


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `--help` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'shoestring' has no attribute {name!r}")
    module = "exporting" if name == "export" else f"commands.{name}"
    return getattr(importlib.import_module(f"shoestring.{module}"), name)
