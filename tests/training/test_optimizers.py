import math

import oracle
import pytest
import torch
import transformers
from runs import adamw, assert_matches, column, examples_by_step, train
from tiny import save_tiny_model

from shoestring.config import Config
from shoestring.optim import quantize
from shoestring.optim.rules import UpdateArgs, UpdateRule, coefficients, state_bytes, state_shapes, step_scalars, update
from shoestring.optim.schedule import LossScaler

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.mark.parametrize(("clip", "clip_by"), [(0.5, "block"), (0.5, "model"), (0, "block"), (1000, "model")])
@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
def test_sgd_matches_torch(biased, chats, tmp_path, sgd, clip, clip_by):
    clipping = {"clip": clip, "clip_by": clip_by}
    run = train(
        biased, chats, tmp_path / "run", optimizer="sgd", lr=0.05, weight_decay=0.1, offload="host", **sgd, **clipping
    )

    def optimizer(model):
        return torch.optim.SGD(oracle.decay_groups(model, 0.1), 0.05, **sgd)

    assert_matches(run, oracle.train(biased, examples_by_step(biased, chats), optimizer, **clipping))


def test_adamw_matches_torch_with_its_defaults(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", eps=None, lr=1e-4)
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), lambda model: adamw(model, 1e-4, eps=1e-8)))


def test_adamw_decays_matrices_only(biased, chats, tmp_path):
    run = train(biased, chats, tmp_path / "run", weight_decay=5.0, beta1=0.5, beta2=0.9)
    steps = examples_by_step(biased, chats)
    assert_matches(run, oracle.train(biased, steps, lambda model: adamw(model, weight_decay=5.0, betas=(0.5, 0.9))))


SCHEDULES = {
    "constant": lambda optimizer: transformers.get_constant_schedule_with_warmup(optimizer, 3),
    "linear": lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 3, 12),
    "cosine": lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 3, 12),
    "cosine-restarts": lambda o: transformers.get_cosine_with_hard_restarts_schedule_with_warmup(o, 3, 12, 2),
    "polynomial": lambda o: transformers.get_polynomial_decay_schedule_with_warmup(o, 3, 12, lr_end=0, power=2),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_match_transformers(llama, chats, tmp_path, schedule):
    run = train(llama, chats, tmp_path / "run", schedule=schedule, warmup=3, steps=12)
    assert_matches(
        run, oracle.train(llama, examples_by_step(llama, chats) * 4, adamw, make_schedule=SCHEDULES[schedule])
    )
    assert column(run, "lr")[:4] == pytest.approx([0, 1e-3 / 3, 2e-3 / 3, 1e-3])


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "momentum": 0.9, "lr": 0.03}])
def test_compact_learns_as_exact_does(llama, chats, tmp_path, settings):
    exact, compact = (
        column(train(llama, chats, tmp_path / precision, precision=precision, steps=60, **settings), "loss")
        for precision in ("exact", "compact")
    )
    assert exact[-1] < exact[0] - 2
    assert compact[-1] == pytest.approx(exact[-1], abs=0.02)


def bits(shape, seed):
    groups, places = quantize.draw_noise(shape, seed, CPU)
    return groups ^ places


def test_rounding_is_right_on_average():
    value = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).exp() * torch.tensor([1, -1]).repeat(32)
    draws = [bits(value.shape, seed) for seed in range(2000)]
    weights = torch.stack([quantize.stochastic_round_bf16(value, noise) for noise in draws])
    assert torch.equal(weights, weights.bfloat16().float())
    torch.testing.assert_close(weights.mean(0), value, rtol=4e-4, atol=0)  # a twentieth of bf16's spacing
    means = torch.stack([quantize.dequantize_exp_avg(*quantize.quantize_exp_avg(value, noise)) for noise in draws])
    torch.testing.assert_close(means.mean(0), value, rtol=0.02, atol=0)
    squares = torch.stack(
        [quantize.dequantize_exp_avg_sq(*quantize.quantize_exp_avg_sq(value**2, noise)) for noise in draws]
    )
    torch.testing.assert_close(squares.mean(0), value**2, rtol=0.02, atol=0)


@pytest.mark.parametrize("precision", ["exact", "compact"])
@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "momentum": 0.9, "nesterov": True}])
def test_a_skipped_update_changes_nothing(precision, settings):
    rule, generator = UpdateRule.of(Config.load(**settings).learning), torch.Generator().manual_seed(0)
    weight = torch.randn(4, 64, generator=generator).to(torch.bfloat16 if precision == "compact" else torch.float32)
    state = {
        name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in state_shapes(rule, (4, 64), precision).items()
    }

    def apply(gradient, seed):
        numbers = step_scalars(lr=0.1, max_norm=1, loss_scale=1, idle=False, device=CPU)
        (scalars,) = coefficients(rule, numbers, gradient.square().sum(), [torch.zeros(())])
        noise = quantize.draw_noise(weight.shape, seed, CPU) if precision == "compact" else None
        update(rule, scalars, UpdateArgs(weight, gradient, state, 0.1, noise))
        return {name: tensor.clone() for name, tensor in (state | {"weight": weight}).items()}

    before = apply(torch.randn(4, 64, generator=generator), 0)
    after = apply(torch.tensor([math.nan, math.inf, -math.inf, 1.0]).repeat(4, 16), 1)
    torch.testing.assert_close(after, before, rtol=1e-6, atol=0)


def test_compact_takes_a_little_over_four_bytes_a_parameter():
    rule = UpdateRule.of(Config.load().learning)
    assert 2 + state_bytes(rule, (4096, 4096), "compact") / 4096**2 == 4.125
    assert 4 + state_bytes(rule, (4096, 4096), "exact") / 4096**2 == 12


def test_the_loss_scale_grows_back_after_clean_steps():
    scaler = LossScaler.for_compute("fp16").after(skipped=True, finite_loss=True)
    assert scaler.loss_scale == 2**15
    for _ in range(1000):
        scaler = scaler.after(skipped=False, finite_loss=True)
    assert (scaler.loss_scale, scaler.skipped_steps, scaler.diverged) == (2**16, 1, False)
