"""The bytes that really move to and from parked memory in a step, against those that the plan prices."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from runs import PLAIN, train, write_pairs
from tiny import save_tiny_model

import shoestring
from shoestring.device import Speed
from shoestring.engine.engine import Engine
from shoestring.engine.offload import DiskBuffer, PinnedBuffer
from shoestring.planner import timing
from shoestring.training import setup

UNITS = 8  # the embedding, six blocks and the head
WEIGHTS = {"offloaded_weights": UNITS}
EVERYTHING = WEIGHTS | {"offloaded_states": UNITS, "offloaded_inputs": UNITS - 2}
ON_DISK = {"weights_on_disk": 4, "states_on_disk": UNITS, "inputs_on_disk": 2}
ONE_WAVE, FOUR_WAVES = {"micro_rows": 1, "microbatches_per_group": 4}, {"micro_rows": 1, "microbatches_per_group": 1}


@pytest.mark.parametrize(
    ("tied", "settings", "placement"),
    [
        (False, {}, WEIGHTS | FOUR_WAVES),
        (False, {}, {"offloaded_weights": 3} | FOUR_WAVES),
        (True, {"precision": "compact"}, EVERYTHING | FOUR_WAVES),
        (True, {}, EVERYTHING | ONE_WAVE),
        (False, {}, EVERYTHING | ON_DISK | FOUR_WAVES),
        (False, {"clip_by": "model"}, EVERYTHING | ONE_WAVE | {"offloads_gradients": True}),
        (False, {"freeze_names": ["*embed*", "*.0.*", "*.1.*", "*.mlp.*"]}, EVERYTHING | FOUR_WAVES),
    ],
)
def test_the_plan_prices_the_bytes_that_cross(tmp_path, monkeypatch, tied, settings, placement):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=UNITS - 2, tie_word_embeddings=tied)
    full_rows = write_pairs(tmp_path / "full.jsonl", [("?" * count, "!" * (42 - count)) for count in range(1, 5)])
    make_plan, step, moved = setup.make_plan, Engine.step, Counter()
    monkeypatch.setattr(setup, "make_plan", lambda *arguments: replace(make_plan(*arguments), **placement))

    def counting(kind, way):
        move = getattr(kind, way)

        def counted(shelf, tensor):
            moved.update({way: tensor.nbytes, kind: tensor.nbytes})
            return move(shelf, tensor)

        return counted

    def counted_step(*arguments):
        with monkeypatch.context() as patch:
            for kind in (PinnedBuffer, DiskBuffer):
                patch.setattr(kind, "load", counting(kind, "load"))
                patch.setattr(kind, "save", counting(kind, "save"))
            return step(*arguments)

    monkeypatch.setattr(Engine, "step", counted_step)
    settings = settings | {"steps": 1, "device": "cpu"}
    train(model, full_rows, tmp_path / "run", **settings)
    estimate = shoestring.plan(model, full_rows, **PLAIN | settings)

    # On a machine that computes at once and moves one byte a second, a step's seconds are its bytes.
    priced_bytes = timing.step_seconds(estimate.workload, estimate.plan, Speed(math.inf, math.inf, 1.0))
    assert priced_bytes == pytest.approx(moved["load"] + moved["save"], rel=0.05)
    assert timing.bus_traffic(estimate.workload, estimate.plan).out_bytes == pytest.approx(moved["save"], rel=0.01)
    assert timing.disk_traffic(estimate.workload, estimate.plan).total_bytes == pytest.approx(
        moved[DiskBuffer], rel=0.05
    )
