"""The command line: parse flags, call the public function of the same name, print its result."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

from shoestring.config import SECTION_OF, SECTIONS, flag, unknown_setting
from shoestring.errors import ShoestringError, UserError
from shoestring.terminal import note


@dataclass(frozen=True)
class Command:
    summary: str
    arguments: dict[str, tuple[str | None, str]]  # name: how many, help
    settings: str  # names of sections or of single settings; as a flag where a setting has its section's name
    json: bool = False


MODEL = {"model": ("?", "A Hub id, a model folder or a run folder.")}
DATA = {"data": ("*", "Files, folders, globs, URLs or Hub datasets.")}
TRAINING = "seed model data learning numbers freezing syncing placement workers saving reporting"
GENERATING = "seed model special_tokens compute device"
COMMANDS = {
    "train": Command("Fine-tune a model on your data.", {**MODEL, **DATA}, f"out {TRAINING}"),
    "resume": Command(
        "Continue a run.",
        {"run": (None, "The run folder."), "data": ("*", "Only if the data has moved: where it is now.")},
        TRAINING,
    ),
    "plan": Command(
        "Say whether a run fits, where everything goes and how long it takes.", {**MODEL, **DATA}, TRAINING, True
    ),
    "preview": Command("Show exactly what will be learned.", {**MODEL, **DATA}, "seed model data", True),
    "eval": Command(
        "Measure loss, perplexity and token accuracy.",
        {**MODEL, **DATA},
        "model data numbers placement evaluating",
        True,
    ),
    "generate": Command(
        "Complete one prompt.", {**MODEL, "prompt": (None, "The text to answer or continue.")}, f"{GENERATING} sampling"
    ),
    "chat": Command("Talk to a model.", {**MODEL}, f"{GENERATING} sampling"),
    "export": Command(
        "Write a model folder, or push it to the Hub.",
        {**MODEL, "folder": (None, "The folder to create.")},
        "seed model exporting",
    ),
    "import": Command(
        "Turn a DeepSpeed, CocktailSGD or clm_model_tuning config into settings.",
        {"file": (None, "The other trainer's JSON or YAML file.")},
        "seq_len --workers",
    ),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows a pipe would otherwise take only one code page
    try:
        name, settings = parse(sys.argv[1:] if argv is None else argv)
        as_json = settings.pop("json", False)
        name = "import_config" if name == "import" else name  # a keyword of Python
        module = importlib.import_module(f"shoestring.commands.{name}")
        module.display(getattr(module, name)(**settings), as_json)
    except ShoestringError as error:
        note(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        sys.exit(1)
    sys.exit(0)


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name and only the settings that were typed, as text for the config to validate."""
    listing = "\n".join(f"  {name:10}{command.summary}" for name, command in COMMANDS.items())
    top = Parser(
        "shoestring",
        "shoestring COMMAND ...",
        f"Fine-tune language models on the hardware that you have.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    name = top.parse_args(argv[:1] or ["--help"]).command
    parser = _command_parser(name)
    typed, extra = parser.parse_known_intermixed_args(argv[1:])
    if extra:
        key = extra[0].partition("=")[0].lstrip("-").replace("-", "_")
        if extra[0].startswith("-") and key not in SECTION_OF:
            raise UserError(unknown_setting(key, as_flag=True))
        parser.error(f"{name} does not take {extra[0]}")
    return name, {key: value for key, value in vars(typed).items() if value not in (None, [])}


def _command_parser(name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(f"shoestring {name}", description=command.summary, allow_abbrev=False)
    usage = ["%(prog)s"]
    for argument, (count, text) in command.arguments.items():
        parser.add_argument(argument, nargs=count, metavar=argument.upper(), help=text)
        usage.append(argument.upper() + ("..." if count == "*" else ""))
    parser.usage = " ".join([*usage, "[settings]"])
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file of settings; flags override it.")
    if command.json:
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    wanted = command.settings.split()
    for part, section in SECTIONS.items():
        group = parser.add_argument_group(section.__doc__)
        for key, field in section.model_fields.items():
            if part in wanted or (key in wanted and key not in SECTIONS) or flag(key) in wanted:
                text = str(field.description).replace("%", "%%")
                if field.default not in (None, ()) and field.default is not False:
                    text += f" [{field.default}]"
                group.add_argument(flag(key), help=text, **_flag_shape(field.annotation))
    return parser


def _flag_shape(annotation: Any) -> dict[str, Any]:
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    kinds = list(_leaves(annotation))
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    metavar = choices or ("N" if int in kinds else "TEXT" if str in kinds else "X")
    return {"metavar": metavar, "nargs": "+" if get_origin(annotation) is tuple else None}


def _leaves(annotation: Any) -> Iterator[Any]:
    """The plain types, and the values of literals, inside an annotation."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
        return
    yield annotation
    for inner in get_args(annotation):
        yield from _leaves(inner)
