"""Settings drawn together by a seed, since faults hide in combinations. SHOESTRING_DRAWS=500 tries more of them.

A draw is refused before it starts, or it is held to two references: bit for bit to its twin, which offloads nothing,
recomputes nothing and does not stop; and up to rounding to the oracle or, with dropout on, to one process.
Compact rounds at random, so a rare draw among hundreds strays just past the loose tolerance: try it in exact first.
"""

import os
import random
from dataclasses import dataclass, fields
from itertools import islice

import oracle
import pytest
import replica_oracle
import runs
import torch
from invocations import run_in_turn
from ranks import on_workers, refusal_with, train_on
from runs import assert_matches, column, write_pairs
from tiny import VOCABULARY, save_tiny_model, tiny_tokenizer

import shoestring
from shoestring.distributed.groups import ProcessGroups
from shoestring.models.h3 import H3Config, H3ForCausalLM

SEED, COMMITTED_DRAWS = 2815, 22
ROWS, STEP_ROWS, STEPS = 9, 4, 5  # so step 3 has one row, which leaves replicas idle

# Three blocks, since only inner ones freeze at random, with matrices large enough for that.
LLAMA = {"num_hidden_layers": 3, "intermediate_size": 1024}
DROPPING = {"n_layer": 3, "n_inner": 1024, "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}
FAMILIES = {
    "llama": ("llama", LLAMA),
    "tied": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", DROPPING),
    "gptj": ("gptj", DROPPING),
    "moe": ("mixtral", {"num_hidden_layers": 3, "intermediate_size": 128}),
    "unsplit": ("gemma3n_text", {"intermediate_size": 1024}),
}
LAYOUTS = {  # replicas, stages, whether to shard
    "alone": (1, 1, True),
    "sharded": (2, 1, True),
    "thirds": (3, 1, True),
    "unsharded": (2, 1, False),
    "pipeline": (1, 2, True),
    "pipelines": (2, 2, True),
}
CHOICES = {
    "compute": {
        **{name: {"compute": name} for name in ("fp32", "bf16", "fp16", "fp8")},
        "fp16_fixed": {"compute": "fp16", "loss_scale": 128},
    },
    "optimizer": {
        "adamw": {},
        "decay": {"weight_decay": 0.5},
        "sgd": {"optimizer": "sgd", "lr": 0.03},
        "nesterov": {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    },
    "clipping": {
        "unclipped": {"clip": 0, "clip_by": "block"},
        "by_block": {"clip": 1, "clip_by": "block"},
        "by_model": {"clip": 1, "clip_by": "model"},
    },
    "freezing": {
        "unfrozen": {},
        "random": {"freeze": "random", "freeze_every": 1, "freeze_first": 0.6, "freeze_last": 0.6},
        "static": {"freeze": "static", "freeze_first": 1},
        "blocks": {"freeze": "blocks", "freeze_every": 2, "train_blocks": 1},
        "names": {"freeze_names": ["*[ew][mt][be]*", "*.0.*"]},  # emb or wte, and the first block
    },
    "sync": {
        **{name: {"sync": name} for name in ("exact", "local", "cocktail")},
        "trickle": {"sync": "trickle", "sync_stride": 2, "sync_warmup": 1},
        "lossless": {"sync": "cocktail", "sync_stride": 1, "sync_top": 1, "sync_bits": 32},
    },
}
# A value that is listed twice is drawn twice as often: the oracle is strictest in exact and fp32.
AXES = {
    "model": [*FAMILIES, "h3", "chunked"],
    "precision": ["exact", "exact", "compact"],
    "compute": [*CHOICES["compute"], *["fp32"] * 9, *["bf16"] * 3, "fp16", "fp16_fixed"],
    "offload": ["none", "host", "disk"],
    "recompute": ["on", "off"],
    "micro_batch": [1, 2, 4],
    "pack": [False, True],
    "optimizer": [*CHOICES["optimizer"]],
    "clipping": [*CHOICES["clipping"]],
    "freezing": [*CHOICES["freezing"]],
    "workers": [*LAYOUTS, "alone", "sharded"],
    "sync": [*CHOICES["sync"], *["exact"] * 3],
    # How it ran until it was stopped, if it was: as it goes on, or with nothing offloaded, or on other workers.
    "start": ["unbroken", "same", "same", "resident", "alone", "sharded", "pipeline"],
    "stop_step": [1, 2, 3, 4],
}
RESIDENT = {"offload": "none", "recompute": "off"}


@dataclass(frozen=True)
class Draw:
    model: str
    precision: str
    compute: str
    offload: str
    recompute: str
    micro_batch: int
    pack: bool
    optimizer: str
    clipping: str
    freezing: str
    workers: str
    sync: str
    start: str
    stop_step: int

    def __str__(self):
        return "-".join(str(getattr(self, field.name)) for field in fields(self))

    @property
    def settings(self):
        settings = {name: getattr(self, name) for name in ("precision", "offload", "recompute", "micro_batch", "pack")}
        for axis, choices in CHOICES.items():
            settings |= choices[getattr(self, axis)]
        # Wide models have gradients near zero, whose rounding a smaller eps would blow up.
        return runs.PLAIN | {"steps": STEPS, "eval_every": 2, "eps": 1e-4, "device": "cpu"} | settings

    @property
    def strict(self):
        return (self.precision, self.compute) == ("exact", "fp32")

    @property
    def drops(self):
        return self.model in ("gpt2", "gptj")

    @property
    def first_workers(self):
        return self.start if self.start in LAYOUTS else self.workers

    def replicas_at(self, steps_done):
        return LAYOUTS[self.first_workers if steps_done < self.stop_step else self.workers][0]

    def regroups_at(self, steps_done):
        return steps_done == self.stop_step and LAYOUTS[self.first_workers][:2] != LAYOUTS[self.workers][:2]

    def updates_locally_at(self, steps_done):
        warm = steps_done >= self.settings.get("sync_warmup", 0)
        return self.sync != "exact" and warm and self.replicas_at(steps_done) > 1

    @property
    def refusal(self):
        """The workers that the manual says are refused, and words of the reason."""
        if self.compute == "fp8":
            return "alone", "fp8 needs a GPU"
        reason = {"moe": "router loss", "unsplit": "cannot be split"}.get(self.model)
        piped = [name for name in (self.first_workers, self.workers) if LAYOUTS[name][1] > 1]
        return (piped[0], reason) if reason and piped else None


def shuffled_cycle(axis):
    """Yields all the values in a new order each time round, so that few draws reach every value."""
    rng = random.Random(f"{SEED} {axis}")
    while True:
        yield from rng.sample(AXES[axis], len(AXES[axis]))


def draws(count):
    return [Draw(*values) for values in islice(zip(*map(shuffled_cycle, AXES), strict=True), count)]


DRAWS = draws(int(os.environ.get("SHOESTRING_DRAWS", COMMITTED_DRAWS)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """By whether it is packed, and the held-out file. Any two of the conversations fit in a row, and no three."""
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(0)

    def write(name, count):
        words = ["".join(rng.choices("abcdefgh", k=rng.randint(1, most))) for most in (2, 9) * count]
        return write_pairs(folder / f"{name}.jsonl", zip(words[::2], words[1::2], strict=True))

    return {False: write("single", ROWS), True: write("double", 2 * ROWS), "held": write("held", 3)}


@pytest.fixture(scope="module")
def models(tmp_path_factory, data):
    """For each kind, the settings that name it and the folder that the oracle starts from."""
    folder = tmp_path_factory.mktemp("models")

    def fit_for_compact(model):
        model.bfloat16().float()

    for kind, (family, sizes) in FAMILIES.items():
        save_tiny_model(folder / kind, family, fit_for_compact, **sizes)
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2, "state_size": 8}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 0}
    h3 = H3ForCausalLM(H3Config(**sizes, **tokens, attention_layers=[2], embedding_dropout=0.0))
    fit_for_compact(h3)
    h3.save_pretrained(folder / "h3")
    tiny_tokenizer().save_pretrained(folder / "h3")
    # The projection between a pair's halves follows from the seed, so a run that moves nothing shows it.
    small = save_tiny_model(folder / "small", edit=fit_for_compact, tie_word_embeddings=True)
    pair = {"model": small, "guide": folder / "llama", "chunk_tokens": 3}
    unmoved = runs.train(data=data[False], out=folder / "unmoved", lr=0, steps=1, **pair)
    return {kind: ({"model": folder / kind}, folder / kind) for kind in (*FAMILIES, "h3")} | {
        "chunked": (pair, unmoved / "model")
    }


def test_the_draws_reach_every_value_and_most_of_them_run():
    everything = draws(COMMITTED_DRAWS)
    running = [draw for draw in everything if not draw.refusal]
    assert 0.75 * len(everything) <= len(running) < len(everything)
    assert "fp8" in {draw.compute for draw in everything}
    for axis, values in AXES.items():
        assert {getattr(draw, axis) for draw in running} == set(values) - {"fp8"}, axis
    assert {draw.sync for draw in running if LAYOUTS[draw.workers][0] > 1} == set(AXES["sync"])
    # Pairs that have code of their own: a tied head on another worker, frozen groups in the clip, a saved residual.
    strict = [draw for draw in running if draw.strict]
    assert any(draw.model == "tied" and LAYOUTS[draw.workers][1] > 1 and draw.sync == "exact" for draw in strict)
    assert any((draw.freezing, draw.clipping) == ("blocks", "by_block") and not draw.drops for draw in strict)
    resumed = [draw for draw in running if draw.start in ("same", "resident") and draw.stop_step in (2, 3)]
    assert any(draw.sync == "trickle" and draw.updates_locally_at(1) for draw in resumed)


@pytest.mark.parametrize("draw", DRAWS, ids=[f"{number}-{draw}" for number, draw in enumerate(DRAWS)])
def test_a_draw_matches_its_references_or_is_refused(draw, models, data, tmp_path):
    named, base = models[draw.model]
    is_packed = draw.pack and draw.model not in ("h3", "chunked")
    settings = draw.settings | named | {"data": data[is_packed], "eval_data": data["held"], "holdout": None}
    run, twin = tmp_path / "run", tmp_path / "twin"
    if draw.refusal:
        layout, reason = draw.refusal
        said = on_layout(layout, refusal_with, settings | flags(layout) | {"out": run}, {})
        assert all(reason in message for message in said)
        assert not run.exists()
        return

    first = settings | flags(draw.first_workers)
    placed = {name: settings[name] for name in RESIDENT} | flags(draw.workers)
    if draw.first_workers != draw.workers:  # other workers round otherwise, so the twin has to move with it
        on_layout(
            draw.first_workers, run_in_turn, [(run, first, draw.stop_step), (twin, first | RESIDENT, draw.stop_step)]
        )
        invocations = [(run, placed, None), (twin, placed | RESIDENT, None)]
    elif draw.start == "unbroken":
        invocations = [(run, first, None), (twin, first | RESIDENT, None)]
    else:
        until_stop = first | RESIDENT if draw.start == "resident" else first
        invocations = [(run, until_stop, draw.stop_step), (run, placed, None), (twin, first | RESIDENT, None)]
    on_layout(draw.workers, run_in_turn, invocations)
    for name in ("step", "loss", "grad_norm", "lr", "eval_loss", "skipped_units", "loss_scale"):
        assert column(run, name) == column(twin, name), name
    torch.testing.assert_close(runs.weights(run), runs.weights(twin), rtol=0, atol=0)

    (held,), tuned = runs.examples_by_step(base, data["held"]), oracle.load(run / "model")
    expected_loss = oracle.mean_loss(tuned, held).item()
    assert column(run, "eval_loss")[-1] == pytest.approx(expected_loss, rel=1e-5 if draw.strict else 2e-3)

    estimate = shoestring.plan(**{name: settings[name] for name in (*named, *CHOICES["freezing"][draw.freezing])})
    frozen = [estimate.workload.freeze_schedule.frozen_at(step) for step in range(STEPS)]
    assert any(frozen) == (draw.freezing != "unfrozen")
    start, always = dict(oracle.load(base).named_parameters()), frozenset.intersection(*frozen)
    assert all(torch.equal(weight, start[name]) for name, weight in tuned.named_parameters() if name in always)

    if draw.drops:
        expected = as_one_process(draw, settings, tmp_path / "alone")
    else:
        rows = runs.examples_by_step(base, data[is_packed], per_step=1 + is_packed)
        steps = [rows[start : start + STEP_ROWS] for start in range(0, ROWS, STEP_ROWS)]
        expected = replica_oracle.train(draw, base, (steps * STEPS)[:STEPS], frozen)
    assert_follows(run, draw, *expected)


def assert_follows(run, draw, losses, norms, model):
    """A reference may end early, with no model, at the step from which it has nothing to say."""
    skips = column(run, "skipped_units")
    assert draw.compute == "fp16" or not any(skips)
    if draw.strict and model is not None:
        assert_matches(run, (losses, norms, model))
    # An overflow under a scale that has yet to adapt leaves out an update that the reference makes.
    clean = next((step for step, count in enumerate(skips) if count), STEPS)
    losses, norms = losses[: clean + 1], norms[:clean]
    assert column(run, "loss")[: len(losses)] == pytest.approx(losses, rel=1e-5 if draw.strict else 2e-3)
    assert column(run, "grad_norm")[: len(norms)] == pytest.approx(norms, rel=1e-5 if draw.strict else 2e-2)


def flags(layout):
    _, stages, shard = LAYOUTS[layout]
    return {"pipeline_stages": stages, "shard": shard}


def on_layout(layout, function, *args):
    replicas, stages, _ = LAYOUTS[layout]
    return on_workers(replicas * stages, function, *args) if layout != "alone" else [function(ProcessGroups(), *args)]


def as_one_process(draw, settings, run):
    """Dropout follows the micro-batches, so one process is the reference for as long as it can have the same ones."""

    def sizes(replicas):
        lengths = (len(share) for share in replica_oracle.shares(range(STEP_ROWS), replicas))
        return [min(draw.micro_batch, length - at) for length in lengths for at in range(0, length, draw.micro_batch)]

    first = sizes(draw.replicas_at(0))
    alike = [
        not draw.updates_locally_at(step) and set(sizes(draw.replicas_at(step))) == {first[0]} for step in range(STEPS)
    ]
    steps = [*alike, False].index(False)
    if steps == 0:
        return [], [], None
    train_on(ProcessGroups(), out=run, **settings | RESIDENT | {"micro_batch": first[0]})
    losses, norms = column(run, "loss")[:steps], column(run, "grad_norm")[:steps]
    return losses, norms, oracle.load(run / "model") if steps == STEPS else None
