import json
import shutil
import signal
import time
from unittest import mock

import oracle
import pytest
import torch
import yaml
from runs import (
    PLAIN,
    SEQ_LEN,
    assert_same,
    column,
    command,
    examples_by_step,
    saved_steps,
    signalled_at,
    stop_at,
    train,
    weights,
    write_chats,
)
from tiny import save_tiny_model

import shoestring
from shoestring.config import Config
from shoestring.config.settings import CheckpointConfig
from shoestring.distributed.groups import ProcessGroups
from shoestring.run_dir import RunFolder
from shoestring.training import run as launch
from shoestring.training import trainer
from shoestring.training.checks import save_interval_seconds
from shoestring.training.evaluate import Evaluation, Score

# Six steps an epoch, reshuffled for each.
SHUFFLED = {
    "shuffle": True,
    "batch_tokens": 2 * SEQ_LEN,
    "epochs": 3,
    "micro_batch": 1,
    "schedule": "cosine",
    "warmup": 2,
}


@pytest.mark.parametrize("offload", ["none", "host", "disk"])
@pytest.mark.parametrize(("precision", "compute"), [("exact", "fp32"), ("compact", "bf16"), ("compact", "fp16")])
def test_a_stop_and_a_resume_change_nothing(dropping, chats, tmp_path, precision, compute, offload):
    settings = SHUFFLED | {
        "precision": precision,
        "compute": compute,
        "offload": offload,
        "holdout": 0.2,
        "eval_every": 4,
    }
    whole = train(dropping, chats, tmp_path / "whole", **settings)
    broken = stop_at(7, dropping, chats, tmp_path / "broken", **settings)
    with signalled_at(8, signal.SIGTERM), pytest.raises(shoestring.ShoestringError, match="Saved step 8"):
        shoestring.resume(broken)
    result = shoestring.resume(broken)
    assert_same(broken, whole)
    assert column(broken, "step") == column(whole, "step")
    assert [result.before.loss, result.after.loss] == [column(broken, "eval_loss")[index] for index in (0, -1)]


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "gemma3n_text"])
def test_resuming_keeps_the_familys_published_names(chats, tmp_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    settings = {"precision": "compact", "optimizer": "sgd", "momentum": 0.9, "clip_by": "model"}
    whole = train(model, chats, tmp_path / "whole", **settings)
    shoestring.resume(stop_at(1, model, chats, tmp_path / "broken", **settings))
    assert_same(tmp_path / "broken", whole)


def test_the_schedule_goes_on_where_it_was(llama, chats, tmp_path):
    settings = {"steps": 20, "warmup": 4, "schedule": "linear"}
    broken = stop_at(12, llama, chats, tmp_path / "broken", **settings)
    shoestring.resume(broken)
    assert column(broken, "lr")[12] == pytest.approx(5e-4)
    assert_same(broken, train(llama, chats, tmp_path / "whole", **settings))


@pytest.mark.parametrize("placement", [{"offload": "host"}, {"recompute": "on"}, {"host_memory": "2GiB"}])
def test_it_can_go_on_in_another_placement(dropping, chats, tmp_path, placement):
    settings = SHUFFLED | {"precision": "compact", "micro_batch": None}
    broken = stop_at(5, dropping, chats, tmp_path / "broken", **settings)
    shoestring.resume(broken, **placement)
    assert_same(broken, train(dropping, chats, tmp_path / "whole", **settings))
    assert RunFolder(broken).recorded()["plan"]["parked_states"] == (4 if "offload" in placement else 0)


def test_a_moved_run_needs_neither_its_base_model_nor_its_directory(dropping, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dropping, "base")
    whole = train("base", write_chats(tmp_path / "chats.jsonl"), tmp_path / "whole", add_tokens="<new>")
    stop_at(2, "base", "chats.jsonl", "run", add_tokens="<new>")
    shutil.rmtree("base")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    monkeypatch.chdir(moved)
    shoestring.resume(".")
    assert_same(moved, whole)


def test_data_that_moved_is_named_again(llama, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    run = stop_at(1, llama, data, tmp_path / "run")
    moved = data.rename(tmp_path / "renamed.jsonl")
    with pytest.raises(shoestring.UserError, match=r"chats\.jsonl"):
        shoestring.resume(run)
    shoestring.resume(run, moved)
    assert_same(run, train(llama, moved, tmp_path / "whole"))


@pytest.mark.parametrize("longer", [{"steps": 9}, {"epochs": 3}])
def test_a_finished_run_can_be_extended(dropping, chats, tmp_path, capsys, longer):
    run = train(dropping, chats, tmp_path / "run", keep=1)
    capsys.readouterr()
    status, _, said = command(capsys, "resume", run)
    assert status == 0 and "already finished" in said
    shoestring.resume(run, **longer)
    assert_same(run, train(dropping, chats, tmp_path / "whole", steps=9))
    with pytest.raises(shoestring.UserError, match="already done 9 steps"):
        shoestring.resume(run, steps=4)


def test_an_extension_past_the_end_of_the_schedule_is_refused(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", keep=1, schedule="linear", schedule_steps=3)
    with pytest.raises(shoestring.UserError, match="learning rate of 0"):
        shoestring.resume(run, steps=9)


def test_a_run_that_kept_nothing_is_not_extended_with_a_fresh_optimizer(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", keep=0)
    assert not (run / "checkpoints").exists()
    with pytest.raises(shoestring.UserError, match="kept no checkpoint"):
        shoestring.resume(run, steps=9)


def test_changed_data_and_settings_are_refused_by_name(llama, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    run = stop_at(1, llama, data, tmp_path / "run")
    for name, value in {"lr": 0.5, "seq_len": 32, "seed": 3, "precision": "compact", "eval_rows": 1}.items():
        with pytest.raises(shoestring.UserError, match=f"--{name.replace('_', '-')} was"):
            shoestring.resume(run, **{name: value})
    saved = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load(saved) | {"clip": 5.0}))
    with pytest.raises(shoestring.UserError, match="--clip was"):
        shoestring.resume(run)
    (run / "config.yaml").write_text(saved)
    write_chats(data, seed=1)
    with pytest.raises(shoestring.UserError, match=r"chats\.jsonl has changed"):
        shoestring.resume(run)
    write_chats(data)
    assert shoestring.resume(run, lr="1e-3").finished


def test_a_folder_holds_one_run(llama, chats, tmp_path):
    run = stop_at(1, llama, chats, tmp_path / "run")
    with pytest.raises(shoestring.UserError, match="shoestring resume"):
        train(llama, chats, run)
    with RunFolder(run).locked(), pytest.raises(shoestring.UserError, match="Another process"):
        shoestring.resume(run)
    with pytest.raises(shoestring.UserError, match="in the way"):
        train(llama, chats, llama)
    with pytest.raises(shoestring.UserError, match="not a folder that you can write in"):
        train(llama, chats, chats / "run")
    with pytest.raises(shoestring.UserError, match="itself"):
        shoestring.resume(run / "checkpoints" / "step-00000001")
    assert saved_steps(run) == [1]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_finishes_the_step_saves_and_prints_the_way_on(llama, chats, tmp_path, capsys, number, status):
    run, handler = tmp_path / "my run", signal.getsignal(signal.SIGINT)
    with signalled_at(2, number):
        found, _, said = command(capsys, "train", llama, chats, "--out", run, "--steps", 5)
    assert (found, saved_steps(run)) == (status, [2])
    assert said.endswith(f"Saved step 2. Continue with: shoestring resume '{run}'\n")
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_leaves_at_once(llama, chats, tmp_path):
    run = tmp_path / "run"
    with signalled_at(3, signal.SIGINT, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        train(llama, chats, run, steps=5, save_every=2, keep=1)
    assert (saved_steps(run), column(run, "step")) == ([2], [1, 2])
    shoestring.resume(run)
    assert_same(run, train(llama, chats, tmp_path / "whole", steps=5))


def test_it_finishes_at_a_target_loss(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", steps=200, lr=1e-2, holdout=0.2, stop_at_loss=3.5, eval_every=2, keep=1)
    *earlier, last = column(run, "eval_loss")
    assert last < 3.5 <= min(earlier)
    assert shoestring.resume(run).step == column(run, "step")[-1] < 200
    with pytest.raises(shoestring.UserError, match="lower --stop-at-loss"):
        shoestring.resume(run, steps=300)
    assert shoestring.train(llama, chats, out=tmp_path / "met", **PLAIN | {"holdout": 0.2}, stop_at_loss=50).step == 0
    with pytest.raises(shoestring.UserError, match="held-out"):
        train(llama, chats, tmp_path / "other", stop_at_loss=3.5)


def test_a_time_limit_leaves_a_model_and_a_way_on(llama, chats, tmp_path):
    run = tmp_path / "run"
    result = shoestring.train(llama, chats, out=run, **PLAIN, time_limit=1e-6)
    assert (result.step, result.finished, bool(weights(run))) == (1, False, True)
    assert shoestring.resume(run, time_limit="1h").finished
    assert_same(run, train(llama, chats, tmp_path / "whole"))


def test_the_time_limit_counts_from_before_a_restart(llama, chats, tmp_path):
    config = Config.load(model=llama, data=chats, out=tmp_path / "run", **PLAIN, time_limit="1h")
    result = launch.start_run(config, ProcessGroups(), launch.Attempt(began_at=time.time() - 3600))
    assert (result.step, result.finished) == (1, False)


def test_slow_saves_are_spaced_out_unless_an_interval_is_given():
    assert [save_interval_seconds(CheckpointConfig(), seconds) for seconds in (0, 60, 1200)] == [900, 900, 12000]
    assert save_interval_seconds(CheckpointConfig(save_interval="5m"), 1200) == 300


def test_a_checkpoint_that_is_scored_later_says_so_and_stays_whole(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", holdout=0.2, keep=1)
    checkpoint = RunFolder(run).newest_intact()
    noted = json.loads((checkpoint.path / "shoestring.json").read_text())
    assert noted["eval_loss"] == checkpoint.eval_loss == column(run, "eval_loss")[-1]


def test_checkpoints_are_also_written_by_time(llama, chats, tmp_path):
    assert saved_steps(train(llama, chats, tmp_path / "run", keep=5, save_interval=1e-6)) == [1, 2, 3]


def test_the_newest_and_the_best_are_kept(llama, chats, tmp_path, capsys):
    other = tmp_path / "other.jsonl"
    other.write_text(json.dumps({"text": "XYZ XYZ XYZ XYZ XYZ XYZ XYZ XYZ"}))
    run = train(llama, chats, tmp_path / "run", steps=12, lr=1e-2, eval_data=other, keep=1, save_every=1, eval_every=1)
    losses = column(run, "eval_loss")[1:]
    best = losses.index(min(losses)) + 1
    assert best < 9
    assert saved_steps(run) == [best, 12]
    assert f"lowest at step {best}" in capsys.readouterr().err
    scores = {which: shoestring.eval(run, other, checkpoint=which).loss for which in ("best", "last")}
    assert scores == pytest.approx({"best": min(losses), "last": losses[-1]}, rel=1e-5)


def test_a_run_that_did_harm_says_so(llama, chats, tmp_path, monkeypatch, capsys):
    scores = [Evaluation.of({"chats": Score(1000 * loss, 0, 1000)}) for loss in (2.0, 3.0, 2.5, 4.0, 2.5)]
    monkeypatch.setattr(trainer, "evaluate", mock.Mock(side_effect=scores))
    train(llama, chats, tmp_path / "run", steps=3, holdout=0.2, keep=1, eval_every=1)
    assert "higher than before training" in capsys.readouterr().err


def test_a_checkpoint_is_a_plain_model_with_no_pickle(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", keep=1)
    (checkpoint,) = (run / "checkpoints").iterdir()
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {".json", ".safetensors", ".jinja"}
    assert len({path.stat().st_mode for path in run.rglob("*.*") if path.is_file() and path.name != ".lock"}) == 1
    torch.testing.assert_close(
        oracle.load(checkpoint).state_dict(), oracle.load(run / "model").state_dict(), rtol=0, atol=0
    )


def test_the_test_split_is_scored_once_at_the_end(llama, chats, tmp_path):
    held = write_chats(tmp_path / "test.jsonl", seed=5)
    run = stop_at(1, llama, chats, tmp_path / "run", test_data=held)
    result = shoestring.resume(run)
    (examples,) = examples_by_step(llama, held, 12)
    assert column(run, "test_loss") == [result.test.loss]
    assert result.test.loss == pytest.approx(oracle.mean_loss(oracle.load(run / "model"), examples).item(), rel=1e-5)


def test_a_newer_format_is_refused(llama, chats, tmp_path):
    run = stop_at(1, llama, chats, tmp_path / "run")
    manifest = run / "checkpoints" / "step-00000001" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(shoestring.UserError, match="newer shoestring"):
        shoestring.resume(run)
