"""Writes the tables of settings.md, and the typed keywords of the Python API: python docs/generate_settings.py"""

import re
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import ByteSize

from shoestring.cli import COMMANDS, function_name, parse
from shoestring.config import SECTION_OF, SECTIONS, flag
from shoestring.config.settings import Seconds, default_text

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- generate_settings.py writes the rest of this page from src/shoestring/config. -->\n"
KEYWORDS = Path(__file__).parents[1] / "src/shoestring/keywords.py"
KEYWORDS_HEADER = '''"""The keywords of each public function, for editors and type checkers.

docs/generate_settings.py writes this file from config/settings.py and the commands in cli.py. Do not edit it.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from shoestring.config import Data, Name
'''
# The config holds these as text, but Python callers may also give a path, or data that is in memory.
PATH_SETTINGS = {"out", "tokenizer", "architecture", "guide", "order", "chat_template", "disk_folder", "base"}
DATA_SETTINGS = {"eval_data", "test_data"}


def flags_of(command: str) -> dict[str, str]:
    """Each flag in the command's help, with what follows it there."""
    with redirect_stdout(StringIO()) as text, suppress(SystemExit):
        parse([command, "--help"])
    plain = re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())  # newer Pythons colour it
    return {name: form for form, name in re.findall(r"^  ((--[\w-]+)(?:,? \S+)*)", plain, re.MULTILINE)}


def table(section, flags: dict[str, dict[str, str]]) -> list[str]:
    takers = {name: [command for command in flags if flag(name) in flags[command]] for name in section.model_fields}
    takers = {name: commands for name, commands in takers.items() if commands}  # the rest are MODEL and DATA
    common = [command for command in flags if all(command in commands for commands in takers.values())]
    lines = [f"\n## {section.__doc__}\n", f"For {listing(common)}.\n", "| Flag | Default | Meaning |", "|---|---|---|"]
    for name, commands in takers.items():
        field = section.model_fields[name]
        form = re.sub(r" \[.*", "...", flags[commands[0]][flag(name)].partition(",")[0])
        meaning = re.sub(r"(--[\w-]+|'\*\S*'|<\|\w+\|>|\$\w+)", r"`\1`", field.description)
        if others := [command for command in commands if command not in common]:
            meaning += f" Also for {listing(others)}."
        cells = (cell.replace("|", r"\|") for cell in (f"`{form}`", default_text(field), meaning))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def listing(commands: list[str]) -> str:
    return ", ".join(f"`{command}`" for command in commands)


def page() -> str:
    flags = {command: flags_of(command) for command in COMMANDS}
    opening = PAGE.read_text("utf-8").partition(MARK)[0] + MARK
    return opening + "".join(f"{line}\n" for section in SECTIONS.values() for line in table(section, flags))


def type_text(annotation) -> str:
    """Returns the type of the Python values that a setting with this annotation accepts."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation is ByteSize:
        return "int | str"
    if annotation == Seconds:
        return "float | str"
    if annotation is NoneType:
        return "None"
    if origin is Annotated:
        return type_text(arguments[0])
    if origin is Literal:
        return "Literal[" + ", ".join(f'"{choice}"' for choice in arguments) + "]"
    if origin in (Union, UnionType):
        return " | ".join(type_text(argument) for argument in arguments)
    if origin is tuple:
        item = type_text(arguments[0])
        return f"{item} | Sequence[{item}]"
    return annotation.__name__


def keyword_line(name: str) -> str:
    if name in PATH_SETTINGS:
        return f"    {name}: Name | None"
    if name in DATA_SETTINGS:
        return f"    {name}: Data | None"
    return f"    {name}: {type_text(SECTION_OF[name].model_fields[name].annotation)}"


def typed_dict(name: str, bases: list[str], lines: list[str]) -> str:
    """Returns the source of a TypedDict, laid out as ruff would format it."""
    arguments = [*(bases or ["TypedDict"]), "total=False"]
    header = f"class {name}({', '.join(arguments)}):"
    if len(header) > 120:
        header = f"class {name}(\n" + "".join(f"    {argument},\n" for argument in arguments) + "):"
    return "\n".join([header, *lines]) + "\n"


def keywords() -> str:
    """Returns keywords.py. It has a TypedDict for each section, and one for each function that inherits from those."""
    section_classes = {}
    function_classes = []
    for name, command in COMMANDS.items():
        remaining = command.all_settings()
        bases = []
        for section in SECTIONS.values():
            if set(section.model_fields) <= set(remaining):
                base = "_" + section.__name__.removesuffix("Config")
                bases.append(base)
                section_classes[base] = typed_dict(base, [], [keyword_line(key) for key in section.model_fields])
                remaining = [key for key in remaining if key not in section.model_fields]
        lines = ["    config: Name | None", *map(keyword_line, remaining)]
        class_name = function_name(name).title().replace("_", "") + "Settings"
        function_classes.append(typed_dict(class_name, bases, lines))
    return "\n\n".join([KEYWORDS_HEADER, *section_classes.values(), *function_classes])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    KEYWORDS.write_text(keywords(), "utf-8")
