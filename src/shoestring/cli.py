"""The command line. It parses flags, calls the public function of the same name, and has display.py print the result.

The flags are built from the settings in config/settings.py, so this file only says which command takes which.
"""

import argparse
import difflib
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from shoestring import api, display
from shoestring.config import SECTION_OF, SECTIONS, flag, unknown_setting
from shoestring.config.settings import Seconds, default_text
from shoestring.errors import ShoestringError, UserError
from shoestring.terminal import note, show

_METAVARS = ((ByteSize, "SIZE"), (Seconds, "TIME"), (int, "N"), (str, "TEXT"), (float, "X"))


@dataclass(frozen=True)
class Command:
    """A command's help, and the settings that it takes.

    `settings` and `unlisted` hold names of sections, and single settings as flags, separated by spaces.
    """

    summary: str
    example: str
    arguments: dict[str, tuple[str | None, str]]  # Each positional argument has argparse's `nargs` and a help text.
    settings: str  # The help lists these, in this order.
    unlisted: str = ""  # These are also taken, so that one set of flags can be given to several commands.
    json: bool = False

    def listed_settings(self) -> list[str]:
        return _settings_in(self.settings)

    def all_settings(self) -> list[str]:
        return _settings_in(f"{self.settings} {self.unlisted}")


MODEL = {"model": ("?", "A Hub id, a model folder or a run folder.")}
DATA = {"data": ("*", "Files, folders, globs, URLs or Hub datasets.")}
TRAINING = "--seed learning data placement saving numbers model freezing workers syncing reporting"
LOADING = "--checkpoint --revision --tokenizer --architecture --trust-remote-code"
READING = (
    "--seq-len --max-examples --columns --assistant --chat-template --score --special-tokens --clean-text --skip-bad "
    "--encoding --ipfs-gateway --ipfs-limit"
)
GENERATING = f"sampling --seed {LOADING} --special-tokens --compute --device"
COMMANDS = {
    "train": Command(
        "Fine-tune a model on your data.",
        "HuggingFaceTB/SmolLM2-135M-Instruct notes/ faq.csv --out runs/mine",
        {**MODEL, **DATA},
        f"--out resuming {TRAINING}",
    ),
    "resume": Command(
        "Continue a run, or train a finished one further.",
        "runs/mine",
        {"run": (None, "The run folder."), "data": ("*", "Only if the data has moved: where it is now.")},
        "--steps --epochs --accept-data-change placement saving workers reporting --eval-data --test-data "
        "--trust-remote-code",
        TRAINING,
    ),
    "plan": Command(
        "Say whether a run fits, where everything goes and how long it takes.",
        "Qwen/Qwen3-8B --gpu-memory 23GiB --host-memory 32GiB",
        {**MODEL, **DATA},
        f"placement {TRAINING}",
        "--out resuming",
        json=True,
    ),
    "preview": Command(
        "Show exactly what will be learned.",
        "HuggingFaceTB/SmolLM2-135M-Instruct notes/ faq.csv",
        {**MODEL, **DATA},
        f"data --seed {LOADING} --add-tokens",
        "model",
        json=True,
    ),
    "eval": Command(
        "Measure loss, perplexity and token accuracy.",
        "runs/mine test.jsonl",
        {**MODEL, **DATA},
        f"evaluating {READING} {LOADING} --precision --compute placement",
        "model data numbers",
        json=True,
    ),
    "generate": Command(
        "Complete one prompt.",
        'runs/mine "What does tea cost?"',
        {**MODEL, "prompt": (None, "The text to answer or continue.")},
        GENERATING,
        "model",
    ),
    "chat": Command("Talk to a model.", "runs/mine", {**MODEL}, GENERATING, "model"),
    "export": Command(
        "Write a model folder, or push it to the Hub.",
        "runs/mine my-model --dtype bf16",
        {**MODEL, "folder": (None, "The folder to create.")},
        f"exporting --seed {LOADING}",
        "model",
    ),
    "import": Command(
        "Turn a DeepSpeed, CocktailSGD or clm_model_tuning config into settings.",
        "ds_config.json --seq-len 2048 > settings.yaml",
        {"file": (None, "The other trainer's JSON or YAML file.")},
        "--seq-len --workers",
    ),
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one-line UserErrors, like every other mistake."""

    def __init__(self, prog: str, usage: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs one command and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # On Windows a pipe would otherwise take only one code page.
    try:
        name, settings = parse(sys.argv[1:] if argv is None else argv)
        as_json = settings.pop("json", False)
        function = function_name(name)
        result = getattr(api, function)(**settings)
        display.show_result(function, result, as_json)
    except ShoestringError as error:
        note(str(error))
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python would otherwise complain about the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    sys.exit(0)


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command's name and only the settings that were typed, as text for the config to validate."""
    name = _command_name(argv[0] if argv else "--help")
    parser = _command_parser(name)
    typed, extra = parser.parse_known_intermixed_args(argv[1:])
    if extra:
        raise UserError(_not_taken(name, extra[0]))
    return name, {key: value for key, value in vars(typed).items() if value not in (None, [])}


def function_name(command: str) -> str:
    """Returns the name of a command's public function, which differs where the command's is a keyword of Python."""
    return "import_config" if command == "import" else command


def _not_taken(name: str, word: str) -> str:
    """Returns the message for a word that the command `name` does not take."""
    setting = None
    if word.startswith("-"):
        setting = word.partition("=")[0].lstrip("-").replace("-", "_")
    match setting:
        case "model" | "data" as key:
            return f"The {key} takes no flag, as in: shoestring {name} {COMMANDS[name].example}"
        case "deepspeed":
            return f"Turn a DeepSpeed config into a --config file with: shoestring import {COMMANDS['import'].example}"
        case "resume" | "resume_from_checkpoint":
            return "Continue a run with: shoestring resume RUN"
        case str(key) if key not in (*SECTION_OF, "json"):
            return unknown_setting(key, as_flag=True)
    return f"{name} does not take {word}. See: shoestring {name} --help"


def _command_name(word: str) -> str:
    """Checks that the first word is a command. For --help and --version it prints the answer and exits."""
    if word == "--version":
        show(f"shoestring {importlib.metadata.version('shoestring')}")
        sys.exit(0)
    if word in ("--help", "-h", "help"):
        listing = [f"  {name:10}{command.summary}" for name, command in COMMANDS.items()]
        show("usage: shoestring COMMAND ...\n\nFine-tune language models on the hardware that you have.\n")
        show("\n".join(["commands:", *listing, "", "shoestring COMMAND --help lists a command's settings."]))
        sys.exit(0)
    if word not in COMMANDS:
        nearest = difflib.get_close_matches(word, COMMANDS, 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The commands are: {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {word}. {hint}")
    return word


def _command_parser(name: str) -> Parser:
    command = COMMANDS[name]
    usage = []
    for argument, (count, _) in command.arguments.items():
        usage.append(f"{argument.upper()}..." if count == "*" else argument.upper())
    if name == "train":
        usage.append("--out RUN")
    parser = Parser(
        f"shoestring {name}",
        f"%(prog)s {' '.join(usage)} [settings]",
        f"{command.summary}\n\n  shoestring {name} {command.example}",
    )
    for argument, (count, text) in command.arguments.items():
        parser.add_argument(argument, nargs=count, metavar=argument.upper(), help=text)
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file of settings; flags override it.")
    if command.json:
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    listed = command.listed_settings()
    groups = {}
    for key in command.all_settings():
        section = SECTION_OF[key]
        if section not in groups:
            groups[section] = parser.add_argument_group(section.__doc__)
        field = section.model_fields[key]
        text = _flag_help(field) if key in listed else argparse.SUPPRESS
        groups[section].add_argument(flag(key), help=text, **_flag_shape(field))
    return parser


def _settings_in(words: str) -> list[str]:
    """Expands names of sections and flags into the names of settings, each once."""
    names: list[str] = []
    for word in words.split():
        if word in SECTIONS:
            names.extend(SECTIONS[word].model_fields)
        else:
            names.append(word.removeprefix("--").replace("-", "_"))
    return list(dict.fromkeys(names))


def _flag_help(field: FieldInfo) -> str:
    text = str(field.description)
    default = default_text(field)
    if default not in ("", "off"):
        text += f" [{default}]"
    return text.replace("%", "%%")  # argparse formats help texts with %.


def _flag_shape(field: FieldInfo) -> dict[str, Any]:
    """Returns argparse's options for a setting: whether it is a switch or a list, and what stands for its value."""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    kinds = list(_leaves(field.annotation))
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    metavar = choices or next(name for kind, name in _METAVARS if kind in kinds)
    return {"metavar": metavar, "nargs": "+" if get_origin(field.annotation) is tuple else None}


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yields the plain types, and the values of literals, inside an annotation."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
        return
    yield annotation
    for inner in get_args(annotation):
        yield from _leaves(inner)
