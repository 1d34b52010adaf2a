"""Small data sets, and ways to run and compare tiny training runs."""

import json
import random
import signal
from contextlib import contextmanager
from unittest import mock

import oracle
import pytest
import torch
from safetensors.torch import load_file

import shoestring
from shoestring.cli import main
from shoestring.engine.engine import Engine

ON_GPU = torch.cuda.is_available()
SEQ_LEN = 64
# Four examples a step, in the order of the file, with nothing that the oracle lacks.
PLAIN = {
    "seq_len": SEQ_LEN,
    "batch_tokens": 4 * SEQ_LEN,
    "epochs": 1,
    "holdout": 0,
    "shuffle": False,
    "pack": False,
    "precision": "exact",
    "compute": "fp32",
    "schedule": "constant",
    "warmup": 0,
    "lr": 1e-3,
    # Adam would blow up a gradient that is zero but for rounding, such as a key bias's, into a full step.
    "eps": 1e-5,
    "keep": 0,
}


def write_chats(path, count=12, seed=0):
    """Conversations whose prompts and replies vary in length, so that masks are uneven."""
    rng = random.Random(seed)

    def words():
        return "".join(rng.choices("abcdefgh ", k=rng.randint(0, 17))).strip() + "."

    return write_pairs(path, [(words(), words()) for _ in range(count)])


def write_pairs(path, pairs):
    turns = ([{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in pairs)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return path


def examples_by_step(model, data, per_step=4, seq_len=SEQ_LEN):
    examples = [(ids, scored) for _, ids, scored in shoestring.preview(model, data, seq_len=seq_len).examples()]
    return [examples[start : start + per_step] for start in range(0, len(examples), per_step)]


def adamw(model, lr=PLAIN["lr"], weight_decay=0.0, eps=PLAIN["eps"], **options):
    return torch.optim.AdamW(oracle.decay_groups(model, weight_decay), lr, eps=eps, **options)


def train(model, data, out, **settings):
    shoestring.train(model, data, out=out, **PLAIN | settings)
    return out


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, name):
    return [line[name] for line in metrics(run) if name in line]


def weights(run):
    return {name: t for file in (run / "model").glob("*.safetensors") for name, t in load_file(file).items()}


def assert_matches(run, expected):
    losses, norms, model = expected
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5)
    torch.testing.assert_close(oracle.load(run / "model").state_dict(), model.state_dict(), rtol=0, atol=2e-6)


def assert_same(run, other):
    """Bit for bit on a CPU. A GPU's attention and embedding kernels sum in any order."""
    rounded = any(tensor.dtype == torch.bfloat16 for tensor in weights(run).values())
    relative, absolute = ((2e-2, 1e-2) if rounded else (1e-4, 1e-5)) if ON_GPU else (0, 0)
    for name in ("loss", "grad_norm", "lr"):
        assert column(run, name) == pytest.approx(column(other, name), rel=relative, abs=0)
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=absolute)


def command(capsys, *words):
    """Runs the command line in this process. Returns its exit status, stdout and stderr."""
    with pytest.raises(SystemExit) as exit:
        main([str(word) for word in words])
    return exit.value.code, *capsys.readouterr()


@contextmanager
def signalled_at(step, *signals):
    """Sends this process the signals in the middle of that step."""
    real_step = Engine.step

    def interrupted_step(engine, batch, steps_done, *args):
        for number in signals if steps_done + 1 == step else ():
            signal.raise_signal(number)
        return real_step(engine, batch, steps_done, *args)

    with mock.patch.object(Engine, "step", interrupted_step):
        yield


def stop_at(step, model, data, out, **settings):
    with signalled_at(step, signal.SIGINT), pytest.raises(shoestring.ShoestringError, match=f"Saved step {step}\\."):
        train(model, data, out, **settings)
    return out


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").iterdir())
