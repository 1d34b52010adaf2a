"""shoestring generate: one completion, streamed."""

from typing import Any

from shoestring.config import Config, Name
from shoestring.errors import UserError
from shoestring.generation import Reply, answer, find_generators
from shoestring.terminal import note


def generate(model: Name | None = None, prompt: str = "", *, echo: bool = True, **settings: Any) -> Reply:
    """The model's reply, as a string. With `echo` it is also printed as it is written."""
    config = Config.load(model=model, **settings)
    if not config.job.model:
        raise UserError('Give the model and a prompt, as in: shoestring generate runs/mine "Hello"')
    speakers = find_generators(config)
    reply = answer(speakers, prompt, echo)
    if echo and not reply and not speakers["tuned"].is_chat and speakers["tuned"].tokenizer.chat_template:
        note("The model took that for a finished text. To ask it a question, add --prompt-format chat.")
    return reply


def display(_reply: Reply, _as_json: bool = False) -> None:
    """It has been streamed."""
