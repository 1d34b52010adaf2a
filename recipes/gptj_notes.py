"""The run of gptj-notes.yaml, as a service would start it for one user's bot."""

import re
from pathlib import Path

import shoestring

RECIPE = Path(__file__).with_name("gptj-notes.yaml")


def tune(root, user, bot, **settings):
    """Learns ROOT/USER/BOT/vault, and returns the model's folder. After a crash, the same call continues the run."""
    if not all(re.fullmatch(r"[\w-]+", name) for name in (user, bot)):  # they come from outside, and become a path
        raise shoestring.UserError("A user's or a bot's name may hold only letters, digits, _ and -.")
    vault, output = (Path(root, user, bot, name) for name in ("vault", "output"))
    if (output / "config.yaml").exists():
        shoestring.resume(output)
    else:
        shoestring.train(data=vault, out=output, config=RECIPE, **settings)
    return output / "model"
