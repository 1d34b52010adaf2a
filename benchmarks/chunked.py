"""Train the chunked model and each of its halves alone on the same tokens, and compare perplexity and speed.

    python benchmarks/chunked.py wiki.valid.raw
    python benchmarks/chunked.py wiki.train.raw --steps 2000 --seq-len 1024 --batch-tokens 16384 --eval-rows 128

Training speed is the median step's. Decoding speed is for one greedy text, with caches.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import shoestring
import shoestring.models.chunked

DECODED_TOKENS = 56


def measure(model: str, data: str, **settings: object) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        result = shoestring.train(model, data, out=Path(scratch, "run"), keep=0, compile="off", **settings)
        lines = map(json.loads, (result.run / "metrics.jsonl").read_text().splitlines())
        speed = statistics.median(line["tokens"] / line["seconds"] for line in lines if "seconds" in line)
        trained = AutoModelForCausalLM.from_pretrained(result.model).to("cuda" if torch.cuda.is_available() else "cpu")
        prompt = torch.arange(100, 107, device=trained.device)[None]
        trained.generate(prompt, max_new_tokens=2)
        start = time.perf_counter()
        trained.generate(prompt, min_new_tokens=DECODED_TOKENS, max_new_tokens=DECODED_TOKENS, do_sample=False)
        decoding = DECODED_TOKENS / (time.perf_counter() - start)
    before, after = result.before, result.after
    return f"{before.perplexity:8.2f} {after.perplexity:8.2f} {after.tokens:8,} {speed:10,.0f} {decoding:10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--large", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--only", nargs="+", default=["small", "chunked", "large"])
    for flag, default in {"steps": 8, "seq-len": 128, "batch-tokens": 512, "eval-rows": 16, "lr": 3e-4}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    settings = vars(parser.parse_args())
    data, small, large, only = (settings.pop(name) for name in ("data", "small", "large", "only"))
    settings |= {"eval_every": settings["steps"], "precision": "compact", "compute": "bf16"}
    print(f"{'':8} {'before':>8} {'after':>8} {'scored':>8} {'training/s':>10} {'decoding/s':>10}")
    for name in only:
        model, guide = {"small": (small, None), "chunked": (small, large), "large": (large, None)}[name]
        print(f"{name:8} {measure(model, data, guide=guide, **settings)}", flush=True)


if __name__ == "__main__":
    main()
