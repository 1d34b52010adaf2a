"""The settings that other trainers' configs need."""

import math

import oracle
import pytest
import runs
import torch
from tiny import save_tiny_model

import shoestring


def test_a_logarithmic_warm_up_and_a_schedule_with_its_own_length_and_floor(llama, chats, tmp_path):
    shares = [0, 0.5, math.log(3, 4), 1, 1, 0.6, 0.2, 0.2, 0.2]
    schedule = {"warmup": 4, "warmup_shape": "log", "schedule": "linear", "schedule_steps": 6, "final_lr_share": 0.2}
    run = runs.train(llama, chats, tmp_path / "run", epochs=3, **schedule)
    assert runs.column(run, "lr") == pytest.approx([1e-3 * share for share in shares])

    def make_schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, [*shares, 0].__getitem__)

    steps = runs.examples_by_step(llama, chats) * 3
    runs.assert_matches(run, oracle.train(llama, steps, runs.adamw, make_schedule=make_schedule))


def test_a_run_can_end_before_its_schedule(llama, chats, tmp_path):
    run = runs.train(llama, chats, tmp_path / "run", schedule="cosine", schedule_steps=6)
    assert runs.column(run, "lr") == pytest.approx([1e-3, 1e-3 * (2 + 3**0.5) / 4, 0.75e-3])


def test_a_fixed_loss_scale_is_applied_undone_and_never_lowered(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    plain = runs.train(model, chats, tmp_path / "plain")
    scaled = runs.train(model, chats, tmp_path / "scaled", compute="fp16", loss_scale=256)
    assert runs.column(scaled, "grad_norm") == pytest.approx(runs.column(plain, "grad_norm"), rel=1e-2)
    with pytest.raises(shoestring.ShoestringError, match=r"step 5: .*not finite"):
        runs.train(model, chats, tmp_path / "overflows", compute="fp16", loss_scale=2**30, steps=40)


def test_evaluation_stops_at_the_cap(llama, chats, tmp_path):
    other = runs.write_chats(tmp_path / "other.jsonl", seed=1)
    result = shoestring.train(llama, other, out=tmp_path / "run", eval_data=chats, eval_rows=4, **runs.PLAIN)
    first_four = runs.examples_by_step(llama, chats)[0]
    assert result.before.tokens == result.after.tokens == oracle.scored_tokens(first_four)
    assert result.before.loss == pytest.approx(oracle.mean_loss(oracle.load(llama), first_four).item(), rel=1e-5)
