"""Full-parameter fine-tuning of language models on the hardware that people have."""

import importlib
from typing import TYPE_CHECKING, Any

from shoestring.errors import ShoestringError, UserError

if TYPE_CHECKING:
    from shoestring.commands.preview import preview

__all__ = ["ShoestringError", "UserError", "preview"]


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `--help` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'shoestring' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shoestring.commands.{name}"), name)
