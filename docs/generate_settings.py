"""Writes the tables of settings.md from the config: python docs/generate_settings.py"""

import re
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

from shoestring.cli import COMMANDS, parse
from shoestring.config import SECTIONS, flag
from shoestring.config.settings import default_text

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- generate_settings.py writes the rest of this page from src/shoestring/config. -->\n"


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


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
