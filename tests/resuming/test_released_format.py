"""Run folders of format 1 open whole. The archives were written by released versions and must never be regenerated.

Each holds runs of very small Llamas, all at step 4, and their random data. format-1.tar.gz is from commit 979f5f5:
- compact/ was stopped by Ctrl-C;
- replicas/ finished, in exact precision, on two workers under --sync trickle.
format-1-0.2.1.tar.gz is from commit 4b16dd6:
- stopped/ was stopped by Ctrl-C;
- sharded/ finished, in exact precision, sharded over two workers;
- marked/ was stopped too, and had been learning replies that are marked "train": false.
expected.json has what that commit's `eval` gave for each, and its losses and token counts when resumed to step 10.
"""

import json
import tarfile
from pathlib import Path

import oracle
import pytest
import torch
import yaml
from ranks import DEVICE, on_workers, resume_on
from runs import ON_GPU, assert_same, column, stop_at, train
from safetensors.torch import load_file
from tiny import save_tiny_model

import shoestring
from shoestring.engine.engine import Engine

SAVED = Path("checkpoints", "step-00000004")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def data_of(released):
    return [released / "chats.jsonl", released / "notes.txt"]


def expected(run):
    return json.loads((run.parent / "expected.json").read_text())[run.name]


def tensors_in(folder, pattern="*.safetensors"):
    return {name: tensor for file in folder.glob(pattern) for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("name", ["compact", "replicas"])
def test_every_tensor_and_the_step_are_restored(released, monkeypatch, name):
    run, real_step, found = released / name, Engine.step, {}
    saved = tensors_in(run / SAVED, "**/*.safetensors")

    def watched_step(engine, batch, steps_done, *args):
        found[steps_done] = {name: engine.params.full_tensor(name).cpu().clone() for name in saved}
        return real_step(engine, batch, steps_done, *args)

    monkeypatch.setattr(Engine, "step", watched_step)
    shoestring.resume(run, data_of(released), steps=5, workers=1)
    assert list(found) == [4]
    torch.testing.assert_close(found[4], saved, rtol=0, atol=0)


def test_a_stopped_run_goes_on_as_it_would_have(released):
    run = released / "compact"
    result = shoestring.resume(run, data_of(released))
    assert (result.step, result.finished) == (10, True) and result.after.loss < result.before.loss
    assert column(run, "tokens") == expected(run)["tokens"]
    # Other rounding noise moves these by up to 0.25%, and lost moments by 1%.
    assert column(run, "loss") == pytest.approx(expected(run)["losses"], rel=6e-3)


def test_replicas_go_on_from_their_own_state(released):
    run = released / "replicas"
    said, _ = on_workers(2, resume_on, run, data=data_of(released), steps=10, device=DEVICE)
    assert "Continuing from step 4" in said and "mean" not in said
    assert column(run, "tokens") == expected(run)["tokens"]
    assert column(run, "loss") == pytest.approx(expected(run)["losses"], rel=1e-3 if ON_GPU else 1e-4)


@pytest.mark.parametrize("name", ["compact", "replicas"])
def test_it_evaluates_and_exports(released, name):
    run = released / name
    evaluation = shoestring.eval(run, released / "chats.jsonl", seq_len=128, compute="fp32")
    assert evaluation.loss == pytest.approx(expected(run)["eval_loss"], rel=1e-5)
    shoestring.export(run, released / "exported")
    exported = dict(oracle.load(released / "exported").named_parameters())
    saved = {name: tensor.float() for name, tensor in tensors_in(run / SAVED).items()}
    torch.testing.assert_close(exported, saved, rtol=0, atol=0)


@pytest.fixture
def released_later(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1-0.2.1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["stopped", "sharded"])
def test_a_later_release_s_run_evaluates_exports_and_goes_on(released_later, name):
    run, data = released_later / name, released_later / "chats.jsonl"
    exported = shoestring.export(run, released_later / "exported").folder
    for model in (run, exported):
        evaluation = shoestring.eval(model, data, seq_len=128, compute="fp32")
        assert evaluation.loss == pytest.approx(expected(run)["eval_loss"], rel=1e-5)
    assert shoestring.resume(run, data, steps=10, workers=1).finished
    assert column(run, "tokens") == expected(run)["tokens"]
    assert column(run, "loss") == pytest.approx(expected(run)["losses"], rel=6e-3 if name == "stopped" else 1e-4)


def test_a_sharded_run_goes_on_sharded(released_later):
    run = released_later / "sharded"
    on_workers(2, resume_on, run, data=released_later / "chats.jsonl", steps=10, device=DEVICE)
    assert column(run, "loss") == pytest.approx(expected(run)["losses"], rel=1e-3 if ON_GPU else 1e-4)


def test_a_run_whose_tokens_are_now_corrected_is_offered_a_way_on(released_later, monkeypatch):
    run, data = released_later / "marked", released_later / "marked.jsonl"
    with pytest.raises(shoestring.UserError, match=r"no longer give the tokens.*--accept-data-change"):
        shoestring.resume(run, data)

    saved, real_step, found = tensors_in(run / SAVED, "**/*.safetensors"), Engine.step, {}

    def watched_step(engine, batch, steps_done, *args):
        found[steps_done] = {name: engine.params.full_tensor(name).cpu().clone() for name in saved}
        return real_step(engine, batch, steps_done, *args)

    monkeypatch.setattr(Engine, "step", watched_step)
    assert shoestring.resume(run, data, accept_data_change=True).finished
    assert list(found) == list(range(4, 10))
    torch.testing.assert_close(found[4], saved, rtol=0, atol=0)


def test_a_mixture_of_version_0_2_keeps_its_balancing_loss(chats, tmp_path):
    """That version applied the config's weight unasked, and recorded nothing about it."""
    model = save_tiny_model(tmp_path / "model", "mixtral", output_router_logits=False, router_aux_loss_coef=0.1)
    run = stop_at(1, model, chats, tmp_path / "run", router_loss=0.1)
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"router_loss": None}
    del config["recorded"]["router_loss_follows_config"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    manifest_file = run / "checkpoints" / "step-00000001" / "checkpoint.json"
    manifest = json.loads(manifest_file.read_text())
    manifest["settings"]["router_loss"] = None
    manifest_file.write_text(json.dumps(manifest))
    shoestring.resume(run)
    assert_same(run, train(model, chats, tmp_path / "whole", router_loss=0.1))
