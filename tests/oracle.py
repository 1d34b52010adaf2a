"""The reference: plain transformers and torch.optim, one unpadded example at a time. It uses none of our code."""

import re

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load(folder):
    has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logits_and_labels(model, example):
    """Returns (tokens, vocabulary) and (tokens,), for the example's loss tokens only."""
    ids, scored = map(torch.as_tensor, example)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits[scored[1:]], ids[1:][scored[1:]]


def summed_loss(model, example):
    return F.cross_entropy(*logits_and_labels(model, example), reduction="sum")


def scored_tokens(examples):
    return sum(int(sum(scored[1:])) for _, scored in examples)


def mean_loss(model, examples):
    return sum(summed_loss(model, example) for example in examples) / scored_tokens(examples)


def router_loss(model, examples):
    """The model's own, for these examples as one padded batch."""
    rows = [torch.as_tensor(ids) for ids, _ in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return (
        model.router_aux_loss_coef
        * model(input_ids=ids, attention_mask=mask.long(), output_router_logits=True).aux_loss
    )


def param_groups(model):
    """The embedding with anything tied to it, each block, and the head."""
    groups = {}
    for name, weight in model.named_parameters():
        block = re.search(r"\.(?:layers|h)\.(\d+)\.", name)
        head = re.search(r"lm_head|embed_out|ln_f|final_layer_?norm|model\.norm|project_out|unembed", name)
        if weight.requires_grad:
            place = "head" if head else "embedding"
            groups.setdefault(block[1] if block else place, []).append(weight)
    return list(groups.values())


def train(
    folder,
    steps,
    make_optimizer,
    clip=1.0,
    clip_by="block",
    micro_batch=None,
    make_schedule=None,
    frozen=None,
    step_loss=mean_loss,
):
    """`steps` is a list of examples for each step. Returns the losses, the gradient norms and the model."""
    model = load(folder).train()
    optimizer = make_optimizer(model)
    schedule = make_schedule(optimizer) if make_schedule else None
    losses, norms = [], []
    for step, examples in enumerate(steps):
        for name, weight in model.named_parameters():
            weight.requires_grad_(not frozen or name not in frozen[step])
        loss = step_loss(model, examples)
        if getattr(model, "router_aux_loss_coef", 0) and model.config.get_text_config().output_router_logits:
            span = micro_batch or len(examples)
            for group in (examples[start : start + span] for start in range(0, len(examples), span)):
                loss = loss + router_loss(model, group) * scored_tokens(group) / scored_tokens(examples)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None]).item())
        if clip:
            groups = param_groups(model) if clip_by == "block" else [list(model.parameters())]
            for group in groups:
                torch.nn.utils.clip_grad_norm_(group, clip / len(groups) ** 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
    return losses, norms, model


def decay_groups(model, weight_decay):
    return [
        {"params": [w for w in model.parameters() if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in model.parameters() if w.ndim <= 1], "weight_decay": 0.0},
    ]
