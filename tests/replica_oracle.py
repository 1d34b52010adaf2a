"""The oracle for a drawn run, whose replicas may go apart, be averaged, and change in number at a resume."""

import copy
import math
import re
from itertools import pairwise

import oracle
import torch


def shares(rows, replicas):
    """Cuts a step's rows into one run for each replica, as evenly as they go."""
    edges = [math.ceil(len(rows) * index / replicas) for index in range(replicas + 1)]
    return [rows[start:end] for start, end in pairwise(edges)]


def train(draw, base, steps, frozen):
    """Returns what `oracle.train` does. It ends, with no model, where a compressed message first changes a weight."""
    settings = draw.settings
    losses, norms = [], []
    model = oracle.load(base).train()
    groups = oracle.decay_groups(model, settings.get("weight_decay", 0))
    if settings.get("optimizer") == "sgd":
        optimizer = torch.optim.SGD(
            groups, settings["lr"], settings.get("momentum", 0), nesterov="nesterov" in settings
        )
    else:
        optimizer = torch.optim.AdamW(groups, settings["lr"], eps=settings["eps"])
    replicas = [(model, optimizer)]
    steps_apart = 0
    for step, rows in enumerate(steps):
        if draw.regroups_at(step):  # from the mean of the weights, and the first replica's moments
            average(replicas)
            replicas = replicas[:1]
        parts = shares(rows, draw.replicas_at(step))
        if draw.updates_locally_at(step):
            replicas += [copy.deepcopy(replicas[0]) for _ in parts[len(replicas) :]]
            steps_apart += 1
        micros = [[part[at : at + draw.micro_batch] for at in range(0, len(part), draw.micro_batch)] for part in parts]
        by_replica = micros if draw.updates_locally_at(step) else [[micro for part in micros for micro in part]]
        results = [
            differentiate(model, own, frozen[step]) for (model, _), own in zip(replicas, by_replica, strict=True)
        ]
        tokens, summed_loss, squared_norm = map(sum, zip(*results, strict=True))
        losses.append(summed_loss / tokens)
        norms.append((squared_norm / len(replicas)) ** 0.5)
        if steps_apart > 1 and draw.sync in ("cocktail", "trickle"):
            return losses, norms, None
        if draw.sync == "lossless":  # after the gradient, which is taken while the messages travel
            average(replicas, skipping=frozen[step])
        for model, optimizer in replicas:
            clipped = parameter_groups(model) if settings["clip_by"] == "block" else [list(model.parameters())]
            if settings["clip"]:
                for group in clipped:
                    torch.nn.utils.clip_grad_norm_(group, settings["clip"] / len(clipped) ** 0.5)
            optimizer.step()
            optimizer.zero_grad()
    average(replicas)
    return losses, norms, replicas[0][0]


def differentiate(model, micros, frozen):
    """Leaves the gradient of the mean loss. Returns the scored tokens, the summed loss and the squared norm."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
    batches = [[example for row in rows for example in row] for rows in micros]
    tokens = sum(map(oracle.scored_tokens, batches))
    if not tokens:
        return 0, 0, 0
    loss = sum(oracle.summed_loss(model, example) for examples in batches for example in examples)
    if getattr(model, "router_aux_loss_coef", 0):
        for examples in batches:
            loss = loss + oracle.router_loss(model, examples) * oracle.scored_tokens(examples)
    (loss / tokens).backward()
    return (
        tokens,
        loss.item(),
        sum(w.grad.double().square().sum().item() for w in model.parameters() if w.grad is not None),
    )


def parameter_groups(model):
    if not hasattr(model, "projection"):
        return oracle.param_groups(torch.nn.ModuleDict({"whole": model}))  # H3's names have no prefix of their own
    # A chunked model's halves number their layers alike, and what lies between them is one more group.
    groups = {}
    for name, weight in model.named_parameters():
        own = re.match(r".*\.layers\.\d+\.|large\.embed|small\.model\.norm", name)
        if weight.requires_grad:
            groups.setdefault(own[0] if own else "bridge", []).append(weight)
    return list(groups.values())


@torch.no_grad()
def average(replicas, skipping=()):
    for named in zip(*(model.named_parameters() for model, _ in replicas), strict=True):
        if named[0][0] not in skipping:
            mean = sum(weight for _, weight in named) / len(named)
            for _, weight in named:
                weight.copy_(mean)
