import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from runs import command, metrics

from shoestring.cli import COMMANDS, parse
from shoestring.config import Config


def test_train_prints_its_result_and_fills_the_run_folder(llama, chats, tmp_path, capsys):
    run = tmp_path / "run"
    status, printed, said = command(capsys, "train", llama, chats, "--out", run, "--steps", 3, "--holdout", 0.2)
    assert status == 0
    assert printed.startswith("held-out perplexity") and f"Model in {run / 'model'}" in printed
    assert "step 3/3" in said and "RAM" in said and "\x1b" not in said
    first, *steps, last = metrics(run)
    assert [line["step"] for line in metrics(run)] == [0, 1, 2, 3, 3]
    assert first.keys() == last.keys() == {"step", "eval_loss", "perplexity"}
    assert {"loss", "lr", "grad_norm", "tokens", "seconds", "gpu_bytes", "host_bytes"} <= steps[0].keys()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert saved["steps"] == 3 and saved["precision"] != "auto" and "torch" in saved["recorded"]["versions"]
    assert command(capsys, "train", "--config", run / "config.yaml", "--out", tmp_path / "again")[1].startswith(
        printed[:80]
    )


def test_eval_prints_json(llama, chats, capsys):
    status, printed, _ = command(capsys, "eval", llama, chats, "--json")
    assert status == 0 and {"loss", "perplexity", "accuracy", "tokens"} <= json.loads(printed).keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("./no-such-model DATA", "no such folder"),
        ("MODEL missing.txt", "missing.txt"),
        ("MODEL DATA --seq-length 5", "Did you mean --seq-len?"),
        ("MODEL DATA --learning-rate 5", "Did you mean --lr?"),
        ("MODEL DATA --per-device-train-batch-size 8", "Did you mean --batch-tokens?"),
        ("MODEL DATA --lora-rank 8", "See --help"),
        ("--model MODEL DATA", "The model takes no flag"),
        ("MODEL DATA --deepspeed ds.json", "shoestring import"),
        ("MODEL DATA --json", "train does not take --json"),
        ("MODEL DATA --device tpu", "TPUs are not supported"),
        ("MODEL DATA --device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("MODEL DATA --config typo.yaml", "typo.yaml:2: Unknown setting epocs. Did you mean epochs?"),
        ("MODEL DATA --config missing.yaml", "missing.yaml"),
        ("MODEL DATA --steps many", "--steps cannot be 'many': give a whole number."),
        ("MODEL DATA --gpu-memory 23", "such as 23GiB"),
        ("MODEL DATA --nesterov", "--momentum"),
        ("MODEL unanswered.jsonl", "nothing to score"),
        ("MODEL", "Name the data"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(llama, chats, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("lr: 3e-4\nepocs: 2\n")
    (tmp_path / "unanswered.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello?"}]}\n')
    words = [{"MODEL": llama, "DATA": chats}.get(word, word) for word in words.split()]
    status, printed, said = command(capsys, "train", *words, "--out", "run")
    assert (status, printed, said.count("\n")) == (2, "", 1)
    assert message in said
    assert not (tmp_path / "run").exists()


def test_flags_override_the_file_and_the_last_flag_wins(llama, tmp_path, capsys):
    (tmp_path / "settings.yaml").write_text("seq_len: 32\nbatch_tokens: 512\ncompile: off\nlr: 3e-4\n")
    flags = ("--config", tmp_path / "settings.yaml", "--seq-len", 8, "--seq-len", 16, "--json")
    plan = json.loads(command(capsys, "plan", llama, *flags)[1])
    assert (plan["seq_len"], plan["batch_tokens"], plan["compiles_update"]) == (16, 512, False)
    assert Config.load(tmp_path / "settings.yaml").learning.lr == 3e-4


def test_plan_says_when_the_checkpoints_would_not_fit(llama, capsys, monkeypatch):
    assert command(capsys, "plan", llama)[2] == ""
    usage = shutil.disk_usage(llama)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    assert "The run folder needs" in command(capsys, "plan", llama)[1]


def test_a_gpu_that_this_torch_cannot_use_is_pointed_out(llama, chats, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
    assert "CUDA build" in command(capsys, "train", llama, chats, "--out", tmp_path / "run", "--steps", 1)[2]


def test_a_mistyped_command_is_named(capsys):
    assert command(capsys, "trian") == (2, "", "Unknown command trian. Did you mean train?\n")


def test_help_lists_what_a_command_heeds(capsys):
    printed = command(capsys, "resume", "--help")[1]
    assert "--time-limit TIME" in printed and "--gpu-memory SIZE" in printed and "--lr" not in printed


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_in_the_help_parses(name):
    assert parse([name, *shlex.split(COMMANDS[name].example.partition(">")[0])])[0] == name


def test_help_needs_no_torch():
    script = f"""
import sys, contextlib
from shoestring.cli import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "torch" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("usage: shoestring") == len(COMMANDS) and "What is learned" in printed
