from dataclasses import replace

import pytest
from runs import assert_same, column, stop_at, train

import shoestring
from shoestring.training import setup


def test_fp8_is_refused_on_hardware_without_it(llama, chats, tmp_path):
    with pytest.raises(shoestring.UserError, match="fp8 needs a GPU"):
        train(llama, chats, tmp_path / "run", compute="fp8", device="cpu")


def test_fp8_learns_as_bf16_does(llama, chats, tmp_path, monkeypatch):
    """On a CPU torchao emulates the products, with the same rounding to fp8."""
    pytest.importorskip("torchao")
    detect = setup.detect
    monkeypatch.setattr(setup, "detect", lambda *args: replace(detect(*args), has_fp8=True))
    settings = {"precision": "compact", "steps": 30, "offload": "host", "recompute": "on"}
    plain, narrow = (
        train(llama, chats, tmp_path / compute, compute=compute, **settings) for compute in ("bf16", "fp8")
    )
    assert column(narrow, "loss") != column(plain, "loss")
    assert column(narrow, "loss") == pytest.approx(column(plain, "loss"), abs=0.01)
    shoestring.resume(stop_at(28, llama, chats, tmp_path / "broken", compute="fp8", **settings))
    assert_same(tmp_path / "broken", narrow)
