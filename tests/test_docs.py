"""The docs name only pages, files, flags and commands that exist."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from shoestring.cli import COMMANDS, parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SETTINGS = runpy.run_path(ROOT / "docs/generate_settings.py")
FLAG = r"(?<![\w-])--[a-z][\w-]*"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("\n## Docs\n")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)\)", table)) == {page.name for page in PAGES[1:]}


@pytest.fixture(scope="module")
def known_flags():
    forms = [form for command in COMMANDS for form in SETTINGS["flags_of"](command).values()]
    return {"--help", *re.findall(FLAG, " ".join([*forms, get_args_parser().format_usage()]))}


@each_page
def test_every_flag_exists(page, known_flags):
    """In shoestring, in torchrun, or in a benchmark that the page runs."""
    text = page.read_text()
    scripts = "".join((ROOT / script).read_text() for script in set(re.findall(r"benchmarks/\w+\.py", text)))
    assert set(re.findall(FLAG, text)) - known_flags - set(re.findall(FLAG, scripts)) == set()


@each_page
def test_every_command_takes_the_flags_that_it_is_shown_with(page):
    blocks = re.findall(r"^ *```.*?^ *```", page.read_text().replace("\\\n", ""), re.MULTILINE | re.DOTALL)
    for arguments in re.findall(r"(?:^ *|-m )shoestring ([^>\n]*)", "\n".join(blocks), re.MULTILINE):
        parse(shlex.split(arguments, comments=True))


def test_the_architecture_names_real_files_and_definitions():
    text, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/shoestring"
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", text):
        assert (source / path).exists() or (ROOT / path).exists(), path
    code = "".join(file.read_text() for file in (*source.rglob("*.py"), *ROOT.glob("recipes/*.py")))
    for name in re.findall(r"`(_[A-Z_]+|[a-z]+_[a-z_]+|[A-Z][a-z]\w+)`", text):
        assert re.search(rf"\b{name}\b", code), name


def test_the_settings_page_is_up_to_date():
    assert SETTINGS["PAGE"].read_text() == SETTINGS["page"](), "Run: python docs/generate_settings.py"


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_the_chart_shows_the_pages_ratios():
    chart = runpy.run_path(ROOT / "docs/draw_chart.py")
    ratios = [f"{ratio:.2f}" for heading in chart["SECTIONS"] for ratio in chart["ratios"](heading).values()]
    assert re.findall(r">([\d.]+)×<", (ROOT / "docs/speed.svg").read_text()) == ratios, "Run: python docs/draw_chart.py"
