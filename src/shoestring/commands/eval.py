"""shoestring eval: loss, perplexity and token accuracy of any model, even one too large for the GPU."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from shoestring.config import Config, Name
from shoestring.config.sections import Compute, Numbers, Precision
from shoestring.data import evaluation_rows
from shoestring.errors import ShoestringError
from shoestring.evaluate import Evaluation, Score, evaluate
from shoestring.models.probe import examine
from shoestring.models.source import Source, find_model, load_tokenizer
from shoestring.parallel.crew import Crew
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import Hardware, detect
from shoestring.planning.planner import choose_numbers, make_plan
from shoestring.planning.team import Team
from shoestring.planning.workload import Workload
from shoestring.run.setup import load_engine, needed_vocabulary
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
    precision, compute = _faithful_numbers(config.numbers, source, hardware)
    work = Workload.of(source, vocabulary, examine(source), config, precision, Team(), rows=rows, seq_len=seq_len)
    forecast = Forecast(work, hardware, config.placement, make_plan(work, hardware, config.placement, compute))
    forecast.refuse_unless_it_fits()
    engine, _ = load_engine(source, forecast, config, vocabulary, Crew())
    evaluation = evaluate(engine, sources)
    if not math.isfinite(evaluation.perplexity):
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


def _faithful_numbers(numbers: Numbers, source: Source, hardware: Hardware) -> tuple[Precision, Compute]:
    """Unless asked otherwise, nothing is rounded that the model's files do not already round."""
    stored = source.config.dtype
    precision = "compact" if stored == torch.bfloat16 else "exact"
    compute = "auto" if hardware.device == "cuda" and stored == torch.bfloat16 else "fp32"
    if hardware.device == "cuda" and stored == torch.float16:
        compute = "fp16"
    asked = {name: value for name, value in numbers if value != "auto"}
    return choose_numbers(Numbers.model_validate({"precision": precision, "compute": compute} | asked), hardware)
