"""An objective is only a few functions of tensors, and the engine then learns what plain autograd would."""

import random
from dataclasses import replace

import oracle
import pytest
import torch
import torch.nn.functional as F
from runs import SEQ_LEN, adamw, assert_matches, column, examples_by_step, train, write_pairs

from shoestring.engine import engine
from shoestring.engine.objective import Head, Objective, cross_entropy

PLACEMENTS = [{"micro_batch": 4}, {"micro_batch": 1, "offload": "disk", "recompute": "on"}]


@pytest.fixture
def use(monkeypatch):
    """Makes runs use an objective, with chunks so short that every sequence spans several of them."""

    def install(objective):
        monkeypatch.setattr(engine, "choose_objective", lambda *_: objective)
        monkeypatch.setattr(engine, "Head", lambda model, plan, ours: Head(model, replace(plan, head_tokens=3), ours))

    return install


def logprob(model, example):
    return -oracle.summed_loss(model, example)


def count_rows(batch):
    return len(batch.lengths)


def test_label_smoothing_matches_torch(llama, chats, tmp_path):
    def step_loss(model, examples):
        logits, labels = zip(*(oracle.logits_and_labels(model, example) for example in examples), strict=True)
        return F.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=0.2)

    run = train(llama, chats, tmp_path / "run", label_smoothing=0.2, micro_batch=1)
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), adamw, step_loss=step_loss))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_token_loss_and_its_metric_match_autograd(llama, chats, tmp_path, use, placement):
    def with_z_loss(logits, labels):
        z_loss = logits.float().logsumexp(-1).square().sum()
        return {"loss": F.cross_entropy(logits.float(), labels, reduction="sum") + 0.1 * z_loss, "z_loss": z_loss}

    z_losses = []

    def step_loss(model, examples):
        logits = torch.cat([oracle.logits_and_labels(model, example)[0] for example in examples])
        z_loss = (logits.exp().sum(-1).log() ** 2).mean()
        z_losses.append(z_loss.item())
        return oracle.mean_loss(model, examples) + 0.1 * z_loss

    use(Objective(token_loss=with_z_loss))
    run = train(llama, chats, tmp_path / "run", **placement)
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), adamw, step_loss=step_loss))
    assert column(run, "z_loss") == pytest.approx(z_losses, rel=1e-5)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_loss_over_pairs_of_packed_sequences_matches_autograd(llama, tmp_path, use, placement):
    rng = random.Random(0)
    # Any two of these conversations fit in a row, and no three.
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(1, longest))) for longest in (2, 9) * 16]
    pairs = write_pairs(tmp_path / "pairs.jsonl", zip(words[::2], words[1::2], strict=True))

    def preference_loss(logprobs):
        chosen, rejected = logprobs.view(-1, 2).unbind(1)
        margins = 0.1 * (chosen - rejected)
        return {"loss": -F.logsigmoid(margins).sum(), "margin": margins.sum()}

    mean_margins = []

    def step_loss(model, examples):
        each = [logprob(model, example) for example in examples]
        margins = 0.1 * (torch.stack(each[::2]) - torch.stack(each[1::2]))
        mean_margins.append(margins.mean().item())
        return (1 + (-margins).exp()).log().mean()

    use(Objective(sequence_loss=preference_loss, divisor=count_rows))
    run = train(llama, pairs, tmp_path / "run", pack=True, batch_tokens=4 * SEQ_LEN, **placement)
    assert_matches(run, oracle.train(llama, examples_by_step(llama, pairs, 8), adamw, step_loss=step_loss))
    assert column(run, "margin") == pytest.approx(mean_margins, abs=1e-5)


def test_a_token_loss_and_a_sequence_loss_add_up(llama, chats, tmp_path, use):
    def step_loss(model, examples):
        logprobs = torch.stack([logprob(model, example) for example in examples])
        return (-logprobs + 0.01 * logprobs**2).mean()

    use(Objective(cross_entropy(), lambda logprobs: {"loss": 0.01 * logprobs.square().sum()}, count_rows))
    run = train(llama, chats, tmp_path / "run", micro_batch=3)
    assert_matches(run, oracle.train(llama, examples_by_step(llama, chats), adamw, step_loss=step_loss))
