"""What someone gets who installs the package: its files, its dependencies, its extras, and another system."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from runs import command

from shoestring.planner import hardware

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    extra: Requirement(only).name for extra, (only, *_) in PROJECT["optional-dependencies"].items() if extra != "dev"
}


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", ".*"))
    expected = {path.relative_to(tmp_path / "src").as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("shoestring/")} == expected
        about = f"shoestring-{PROJECT['version']}.dist-info"
        assert b"Apache License" in wheel.read(f"{about}/licenses/LICENSE")
        assert b"shoestring = shoestring.cli:main" in wheel.read(f"{about}/entry_points.txt")


def test_the_dependencies_are_what_the_code_imports():
    imported = set()
    for file in ROOT.glob("src/shoestring/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported.update(name.partition(".")[0] for name in names)
    # `compression` joins the standard library in Python 3.14.
    imported -= {*sys.stdlib_module_names, "compression", "shoestring", *EXTRAS.values()}
    providers = packages_distributions()
    assert {canonicalize_name(providers[module][0]) for module in imported} == {
        canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]
    }


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_one_line_that_installs_it(extra, llama, chats, tmp_path, monkeypatch, capsys):
    package = EXTRAS[extra]
    for module in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    record = hardware.Hardware
    monkeypatch.setattr(hardware, "Hardware", lambda *args, **more: replace(record(*args, **more), has_fp8=True))
    asking = {
        "datasets": ["someone/some-dataset"],
        "fp8": [chats, "--compute", "fp8"],
        "tensorboard": [chats, "--tensorboard"],
        "wandb": [chats, "--wandb", "project"],
    }
    status, _, message = command(capsys, "train", llama, *asking[extra], "--out", tmp_path / "run")
    assert status == 2 and len(message.splitlines()) == 1 and not (tmp_path / "run").exists()
    assert message.rstrip().endswith(shlex.join([sys.executable, "-m", "pip", "install", package]))


def test_nothing_says_to_install_this_project_by_name():
    """It is not on PyPI, where the name could be anyone's."""
    for pattern in ("*.md", "docs/*.md", "recipes/*.*", "benchmarks/*.py", "src/**/*.py"):
        for file in ROOT.glob(pattern):
            assert not re.search(r"pip install (-\S+ )*['\"]?shoestring(?![\w/-])", file.read_text()), file


def test_everything_imports_and_a_cpu_run_works_without_unix(llama, tmp_path):
    # Windows opens files and pipes in a code page, not in UTF-8.
    encodings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "cp1252"}
    script = Path(__file__).with_name("without_unix.py")
    subprocess.run([sys.executable, script, llama], cwd=tmp_path, env=os.environ | encodings, check=True)
    assert (tmp_path / "exported/model.safetensors").exists()
