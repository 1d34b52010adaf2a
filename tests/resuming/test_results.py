"""What a run leaves is the model to use, and nothing of the user's is lost on the way."""

import json
import shutil
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import yaml
from invocations import call_until_rename
from ranks import FORKING
from runs import PLAIN, SEQ_LEN, assert_same, column, command, saved_steps, stop_at, train, weights, write_chats

import shoestring
from shoestring.config import Config
from shoestring.run_dir import RunFolder
from shoestring.training.evaluate import Score
from shoestring.training.workers import run_steps


@pytest.mark.parametrize(("steps", "most_steps"), [(1, 1), (6, 6), (200, 40)])
def test_a_ruined_run_fails_with_nothing_held_out(llama, chats, tmp_path, capsys, steps, most_steps):
    run = tmp_path / "run"
    flags = "--lr", 3, "--warmup", 0, "--holdout", 0, "--steps", steps
    status, shown, said = command(capsys, "train", llama, chats, "--out", run, *flags)
    assert status == 1 and "ruined" in said and "Try it" not in shown
    assert not (run / "model").exists()
    assert column(run, "step")[-1] <= most_steps
    with pytest.raises(shoestring.UserError, match="ruined the model"):
        shoestring.export(run, tmp_path / "exported")


def test_a_resumed_run_is_held_to_its_first_loss_too(llama, chats, tmp_path):
    run = stop_at(1, llama, chats, tmp_path / "run", lr=3, steps=4)
    with pytest.raises(shoestring.ShoestringError, match="ruined"):
        shoestring.resume(run)


@pytest.fixture
def unlike(tmp_path):
    """Held-out text that gets harder to predict the more is learned of the chats."""
    path = tmp_path / "unlike.jsonl"
    path.write_text(json.dumps({"text": "XYZ XYZ XYZ XYZ XYZ XYZ XYZ XYZ"}))
    return path


def test_the_result_is_the_best_model_where_the_last_is_clearly_worse(llama, chats, unlike, tmp_path):
    run = tmp_path / "run"
    settings = PLAIN | {"steps": 12, "lr": 1e-2, "eval_data": unlike, "keep": 1, "eval_every": 1}
    result = shoestring.train(llama, chats, out=run, **settings, test_data=write_chats(tmp_path / "t.jsonl", seed=9))
    losses = column(run, "eval_loss")[1:]
    best_step = losses.index(min(losses)) + 1
    assert losses[-1] > min(losses) + 0.5
    best = oracle.load(run / "checkpoints" / f"step-{best_step:08d}")
    torch.testing.assert_close(oracle.load(run / "model").state_dict(), best.state_dict(), rtol=0, atol=0)
    assert (result.step, result.model_step, result.after.loss) == (12, best_step, min(losses))
    assert shoestring.eval(run, unlike).loss == pytest.approx(min(losses), rel=1e-5)
    assert shoestring.eval(run, tmp_path / "t.jsonl", seq_len=SEQ_LEN).loss == pytest.approx(result.test.loss, rel=1e-5)

    shoestring.resume(run, steps=14)
    whole = train(llama, chats, tmp_path / "whole", **settings | {"steps": 14})
    assert_same(run, whole)
    assert shoestring.resume(run, steps=15, keep=0).model_step == best_step


def test_a_few_held_out_tokens_must_show_a_larger_gap():
    assert not Score(loss_sum=1.82 * 10, tokens=10).is_clearly_above(1.51)
    assert Score(loss_sum=1.82 * 1000, tokens=1000).is_clearly_above(1.51)


def test_leaving_the_steps_early_saves_and_the_run_goes_on_as_if_unbroken(llama, chats, tmp_path):
    settings = PLAIN | {"steps": 6, "holdout": 0.2, "eval_every": 2}
    run, seen = tmp_path / "run", []
    for step in run_steps(Config.load(model=llama, data=chats, out=run, **settings)):
        seen.append(step)
        if step.step == 3:
            break
    assert [step.loss for step in seen] == column(run, "loss")
    assert [step.eval_loss for step in seen] == [None, column(run, "eval_loss")[1], None]
    assert saved_steps(run) == [3] and weights(run)
    shoestring.resume(run)
    assert_same(run, train(llama, chats, tmp_path / "whole", **settings))


def test_resume_keeps_what_the_user_put_in_the_run(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", keep=1)
    (run / "model" / "gguf").mkdir()
    mine = {"notes.txt": "mine", "gguf/q8.gguf": "converted", "adapter.safetensors": "also mine"}
    for name, text in mine.items():
        (run / "model" / name).write_text(text)
    (run / "model" / "generation_config.json").write_text('{"temperature": 0.3}')
    (run / "checkpoints" / "step-00000003" / "q4.gguf").write_text("converted too")
    (run / "checkpoints" / "step-00000003" / "optimizer" / ".notes").write_text("hidden")
    written = {path.name for path in (run / "model").iterdir()}

    shoestring.resume(run, steps=6)
    assert {name: (run / "model" / name).read_text() for name in mine} == mine
    assert (run / "model" / "generation_config.json.previous").read_text() == '{"temperature": 0.3}'
    assert {path.name for path in (run / "model").iterdir()} == written | {"generation_config.json.previous"}
    assert (run / "checkpoints" / "step-00000003-kept" / "q4.gguf").read_text() == "converted too"
    assert (run / "checkpoints" / "step-00000003-kept" / "optimizer" / ".notes").read_text() == "hidden"
    assert not (run / "checkpoints" / "step-00000003").exists()


def die_in(function, *args, at_rename_of, **settings):
    """Calls the function in a process that dies, with no cleaning up, where it would rename that file or folder."""
    child = FORKING.Process(target=call_until_rename, args=(at_rename_of, function, args, settings))
    child.start()
    child.join()
    assert child.exitcode == 9


@pytest.mark.parametrize("moment", ["model", ".model.partial", "notes.txt"])
def test_a_kill_while_the_result_is_replaced_leaves_a_whole_one(llama, chats, tmp_path, moment):
    run = train(llama, chats, tmp_path / "run", keep=1)
    (run / "model" / "notes.txt").write_text("mine")
    old = weights(run)
    die_in(shoestring.resume, run, steps=6, at_rename_of=moment)

    shoestring.eval(run, chats, seq_len=SEQ_LEN)
    assert (run / "model" / "notes.txt").read_text() == "mine"
    assert weights(run).keys() == old.keys()
    shoestring.resume(run)
    assert_same(run, train(llama, chats, tmp_path / "whole", steps=6))
    assert [path.name for path in run.glob(".model*")] == []


def test_the_next_export_clears_up_after_a_killed_one(llama, tmp_path):
    (tmp_path / ".mine.partial").mkdir()
    die_in(shoestring.export, llama, tmp_path / "first", at_rename_of=".first.partial")
    assert (tmp_path / ".first.partial").is_dir()
    shoestring.export(llama, tmp_path / "second")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "second"]


def test_an_export_leaves_one_that_is_under_way_alone(llama, tmp_path):
    real_rename = Path.rename

    def rename(path, target):
        if path.name == ".first.partial":
            shoestring.export(llama, tmp_path / "second")
            with pytest.raises(shoestring.UserError, match="Another process is writing"):
                shoestring.export(llama, tmp_path / "first")
        return real_rename(path, target)

    with mock.patch.object(Path, "rename", rename):
        shoestring.export(llama, tmp_path / "first")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]


def test_a_flag_overrides_its_alternative_in_a_settings_file(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("steps: 7\neval_data: held.jsonl\n")
    config = Config.load(file, epochs=10, holdout="0.1")
    assert (config.learning.steps, config.learning.epochs, config.data.eval_data) == (None, 10, ())
    assert Config.load(file, holdout="0").data.eval_data == ("held.jsonl",)


def test_a_reused_config_follows_the_new_data(llama, chats, tmp_path):
    first = train(llama, chats, tmp_path / "first")
    more = write_chats(tmp_path / "more.jsonl", count=24)
    file = shutil.copy(first / "config.yaml", tmp_path / "settings.yaml")
    assert shoestring.train(config=file, data=more, out=tmp_path / "more").step == 6
    assert shoestring.train(config=file, epochs=3, out=tmp_path / "longer").step == 9
    shoestring.train(config=file, out=tmp_path / "again")
    assert_same(tmp_path / "again", first)
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"steps": 2}))
    assert shoestring.train(config=file, data=more, out=tmp_path / "edited").step == 2


def test_other_tokens_of_the_same_number_are_refused(llama, tmp_path):
    data = tmp_path / "notes.txt"
    data.write_bytes("Čaj stojí tři mušle, a káva čtyři. ".encode("cp1250") * 20)
    run = stop_at(1, llama, data, tmp_path / "run", encoding="cp1250")
    assert shoestring.preview(llama, data, seq_len=SEQ_LEN, encoding="iso-8859-2").train_tokens == (
        shoestring.preview(llama, data, seq_len=SEQ_LEN, encoding="cp1250").train_tokens
    )
    with pytest.raises(shoestring.UserError, match="--encoding has changed"):
        shoestring.resume(run, encoding="iso-8859-2")
    assert shoestring.resume(run, encoding="windows-1250").finished


def test_rows_that_earlier_steps_may_have_trained_on_are_not_scored_after_a_change_of_data(llama, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    run = stop_at(3, llama, data, tmp_path / "run", holdout=0.2, steps=5, eval_every=1, keep=1, lr=1e-2)
    best = RunFolder(run).best_checkpoint()
    write_chats(data, count=13)
    with pytest.raises(shoestring.UserError, match="--accept-data-change"):
        shoestring.resume(run)
    result = shoestring.resume(run, accept_data_change=True)
    assert result.finished and result.after is None
    assert json.loads((run / "model" / "shoestring.json").read_text())["eval_loss"] is None
    assert saved_steps(run) == [best.step, 5]
    assert shoestring.resume(run, steps=6).finished


def test_harder_data_does_not_pass_for_ruin(llama, tmp_path):
    easy, hard = tmp_path / "easy.txt", tmp_path / "hard.txt"
    easy.write_text("aaaaaaaa " * 400)
    hard.write_text("The quick brown fox, who jumps OVER dogs? " * 100)
    model = train(llama, easy, tmp_path / "base", steps=30, lr=1e-2)
    ordered = train(model, [easy, hard], tmp_path / "ordered", lr=1e-4)
    assert column(ordered, "loss")[-1] > 7 > 1 > column(ordered, "loss")[0]
    run = train(model, easy, tmp_path / "run", steps=3, lr=1e-4, keep=1)
    assert shoestring.resume(run, hard, steps=8, accept_data_change=True).finished


@pytest.mark.parametrize("out", ["data/run", "data"])
def test_a_run_inside_its_data_folder_resumes(llama, tmp_path, out):
    (tmp_path / "data").mkdir()
    write_chats(tmp_path / "data" / "chats.jsonl")
    whole = train(llama, tmp_path / "data", tmp_path / "whole")
    shoestring.resume(stop_at(1, llama, tmp_path / "data", tmp_path / out))
    assert_same(tmp_path / out, whole)


def test_a_run_folder_may_not_hide_some_of_the_data(llama, tmp_path):
    (tmp_path / "data" / "more").mkdir(parents=True)
    write_chats(tmp_path / "data" / "chats.jsonl")
    write_chats(tmp_path / "data" / "more" / "chats.jsonl", seed=1)
    with pytest.raises(shoestring.UserError, match="holds some of the data"):
        train(llama, tmp_path / "data", tmp_path / "data" / "more")
