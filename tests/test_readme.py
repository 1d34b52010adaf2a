"""The README's commands, read from it and run in its order and in its own words.

A folder is preferred to a Hub id of the same name, so a tiny model is saved under each id.
"""

import io
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import runs
from tiny import save_tiny_model

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
COMMANDS = [shlex.split(line, comments=True) for kind, code in BLOCKS if kind != "python" for line in code.splitlines()]
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def write_what_it_names():
    for name in {word for words in COMMANDS for word in words if re.fullmatch(r"(?!runs/)[\w-]+/[\w.-]+", word)}:
        save_tiny_model(name, max_position_embeddings=2048)
    Path("notes").mkdir()
    for number in range(12):
        Path(f"notes/{number}.md").write_text(f"# Day {number}\n\nIt rained, and we drank {number} pots of tea.\n")
    Path("faq.csv").write_text("Question,Answer\n" + "".join(f"Tea for {n}?,{2 * n} coins.\n" for n in range(12)))
    runs.write_chats(Path("chats.jsonl"))
    Path("ds_config.json").write_text(json.dumps(DEEPSPEED))


def test_every_command_and_program_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("What does tea cost?\n"))
    write_what_it_names()
    resumed = [words[2] for words in COMMANDS if words[:2] == ["shoestring", "resume"]]
    for words in COMMANDS:
        match words:
            case ["pip", "install", "."]:
                pass  # test_install.py builds that wheel
            case ["python", "-m", module]:
                monkeypatch.delitem(sys.modules, f"{module}.__main__", raising=False)  # as in a new process
                runpy.run_module(module, run_name="__main__")
                assert "after:" in capsys.readouterr().out
            case ["shoestring", "train", *_, "--out", run] if run in resumed:
                with runs.signalled_at(2, signal.SIGINT):
                    assert runs.command(capsys, *words[1:])[0] == 128 + signal.SIGINT
            case ["shoestring", *arguments, ">", file]:
                Path(file).write_text(output_of(capsys, arguments))
            case _:
                assert words[0] == "shoestring", f"Teach this test to run: {shlex.join(words)}"
                output_of(capsys, words[1:])
    for kind, code in BLOCKS:
        if kind == "python":
            exec(code, {})
    trained = [Path(words[words.index("--out") + 1]) for words in COMMANDS if "--out" in words]
    assert trained and all(runs.weights(run) and runs.column(run, "loss") for run in trained)


def output_of(capsys, arguments):
    status, output, notes = runs.command(capsys, *arguments)
    assert status == 0 and output, f"{shlex.join(arguments)}: {notes}"
    return output


def test_the_make_targets_exist():
    targets = re.findall(r"`make (\w+)`", README)
    assert targets and subprocess.run(["make", "--dry-run", *targets], cwd=ROOT).returncode == 0
