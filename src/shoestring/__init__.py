"""Full-parameter fine-tuning of language models on the hardware that people have."""

import os

from shoestring.api import chat, eval, export, generate, import_config, plan, preview, resume, steps, train
from shoestring.errors import ShoestringError, UserError

# This must be set before torch loads, which the imports above do not cause. Its threads otherwise spin for so long
# that training all but stops when another program is busy.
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
    "steps",
    "train",
]
