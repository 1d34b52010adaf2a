"""shoestring eval: loss, perplexity and token accuracy of any model, even one too large for the GPU."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from shoestring.config import Config, Name
from shoestring.data import evaluation_rows
from shoestring.engine.onednn import fastest_fp32_products
from shoestring.errors import ShoestringError
from shoestring.evaluate import Evaluation, Score, evaluate
from shoestring.models.probe import examine
from shoestring.models.source import Source, find_model, load_tokenizer
from shoestring.parallel.crew import Crew
from shoestring.planning.hardware import Hardware, detect
from shoestring.planning.team import Team
from shoestring.run.loading import load_engine
from shoestring.run.setup import make_forecast, needed_vocabulary
from shoestring.terminal import show, show_table

_TOKENS_A_PASS = {"cpu": 2048, "cuda": 32768}  # enough on a GPU to hide the transfer of parked weights


def eval(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Evaluation:
    """Scores all of `data`. The result is weighted by token, and `sources` has each source's own."""
    config = Config.load(model=model, data=data, **settings)
    source = find_model(config.job.model, config.model)
    hardware, tokenizer = detect(config.placement), load_tokenizer(source)
    sources = evaluation_rows(
        config.job.data, tokenizer, config.data, stride=config.evaluating.stride, context_tokens=source.context_tokens
    )
    first = next(iter(sources.values()))
    seq_len, vocabulary = first.seq_len, needed_vocabulary(source, tokenizer, first.stores)
    rows = min(max(map(len, sources.values())), max(1, _TOKENS_A_PASS[hardware.device] // seq_len))
    config, anatomy = _with_faithful_numbers(config, source, hardware), examine(source)
    forecast = make_forecast(
        config, source, anatomy, hardware, Team(), vocabulary=vocabulary, rows=rows, seq_len=seq_len
    )
    forecast.refuse_unless_it_fits()
    engine, _ = load_engine(source, forecast, config, vocabulary, Crew())
    has_room_for_kernels = forecast.reusable_bytes > 0
    with engine.heap.reusing(), fastest_fp32_products() if has_room_for_kernels else nullcontext():
        evaluation = evaluate(engine, sources, by_length=True)
    if not math.isfinite(evaluation.perplexity):
        compute = forecast.plan.asked_compute
        raise ShoestringError(f"The perplexity of {source.name} is not finite in {compute}. Check its weights.")
    return evaluation


def display(evaluation: Evaluation, as_json: bool) -> None:
    def figures(score: Score) -> dict[str, float]:
        return {name: getattr(score, name) for name in ("loss", "perplexity", "accuracy", "tokens")}

    if as_json:
        show(
            json.dumps(figures(evaluation) | {"sources": {name: figures(s) for name, s in evaluation.sources.items()}})
        )
        return
    scores = evaluation.sources | ({"all": evaluation} if len(evaluation.sources) > 1 else {})
    rows = [
        (name, f"{s.loss:.4f}", f"{s.perplexity:.2f}", f"{s.accuracy:.1%}", f"{s.tokens:,}")
        for name, s in scores.items()
    ]
    show_table([("", *figures(evaluation)), *rows])


def _with_faithful_numbers(config: Config, source: Source, hardware: Hardware) -> Config:
    """Unless asked otherwise, nothing is rounded that the model's files do not already round."""
    stored = source.config.dtype
    precision = "compact" if stored == torch.bfloat16 else "exact"
    compute = "auto" if hardware.device == "cuda" and stored == torch.bfloat16 else "fp32"
    if hardware.device == "cuda" and stored == torch.float16:
        compute = "fp16"
    asked = {name: value for name, value in config.numbers if value != "auto"}
    return config.replace(**{"precision": precision, "compute": compute} | asked)
