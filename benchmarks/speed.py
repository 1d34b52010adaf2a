"""Time `shoestring train` beside its peers, on the same weights and data, each in a process of its own.

    python benchmarks/speed.py --shape 8b --gpu-memory 23GiB
    python benchmarks/speed.py --shape 3b --gpu-memory 12GiB --tokens 4096 16384 65536 --peers zero3-reflow
    python benchmarks/speed.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.json --peers trainer

A shape has random weights and learns one batch of random tokens: speed is the median step after two of warm-up, and
the loss is the last step's. Real data is one epoch: speed and loss are over all its steps.
Other flags go to shoestring.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peers import LEARNING_RATE, PEERS
from shapes import SHAPES, write_model, write_rows

import shoestring

ON_GPU = torch.cuda.is_available()
WARM_UP_STEPS = 2
TRAINER_ROWS = 8  # its default, for examples of mixed lengths


def logged_steps(metrics):
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [step for step in map(json.loads, lines) if "seconds" in step]


def measure(command, metrics, most_steps):
    """Its steps and what it said. It is not left to write its result, which for 8B is 16 GB."""
    with tempfile.TemporaryFile("w+") as said:
        with subprocess.Popen([sys.executable, *map(str, command)], stdout=said, stderr=said) as process:
            while process.poll() is None and len(logged_steps(metrics)) != most_steps:
                time.sleep(0.2)
            failed = process.poll()
            process.kill()
        said.seek(0)
        text = said.read()
    if failed or re.search("Compiling failed|out of memory", text):
        print(text[-4000:], file=sys.stderr)
    return [] if failed else logged_steps(metrics), text


def speed_and_loss(steps, whole_epoch):
    if not whole_epoch:
        rates = [step["scored_tokens"] / step["seconds"] for step in steps[WARM_UP_STEPS:]]
        return statistics.median(rates), steps[-1]["loss"]
    tokens = sum(step["scored_tokens"] for step in steps)
    summed_loss = sum(step["loss"] * step["scored_tokens"] for step in steps)
    return tokens / sum(step["seconds"] for step in steps), summed_loss / tokens


def compare(model, data, tokens, options, flags, scratch):
    real = options.data is not None
    most_steps = None if real else options.steps
    common = {"seq_len": options.seq_len, "batch_tokens": tokens, "holdout": 0}
    settings = common | {"lr": LEARNING_RATE, "schedule": "constant", "warmup": 0, "keep": 0}
    settings |= {"epochs": 1} if real else {"steps": options.steps, "compile": "on"}
    (scratch / "settings.json").write_text(json.dumps(settings))
    train = ["-m", "shoestring", "train", model, data, "--out", scratch / "run", "--config", scratch / "settings.json"]
    ours, said = measure([*train, *flags], scratch / "run" / "metrics.jsonl", most_steps)
    if not ours:
        return
    print(f"\n{tokens:,} tokens a step", *re.findall(r"^(?:Device|Plan|GPU|RAM|Time|The) .*", said, re.M), sep="\n")
    print(f"{'':14}tokens/s  ours/this  first loss    loss  GPU GiB  RAM GiB  first step s")
    our_speed, _ = speed_and_loss(ours, real)

    def show(name, steps):
        (speed, loss), last = speed_and_loss(steps, real), steps[-1]
        print(
            f"{name:12}{speed:>10,.0f}{our_speed / speed:>11.2f}{steps[0]['loss']:>12.4f}{loss:>8.4f}"
            f"{last['gpu_bytes'] / 2**30:>9.1f}{last['host_bytes'] / 2**30:>9.1f}{steps[0]['seconds']:>14.1f}"
            + (f"  {statistics.median(step['flops'] for step in steps) / 1e12:.3g} TFLOP/s" if "flops" in last else ""),
            flush=True,
        )

    show("shoestring", ours)
    for peer in options.peers:
        previewed = shoestring.preview(model, data, **common).examples()
        examples = [(ids.tolist(), scored.tolist()) for _, ids, scored in previewed]
        # About the same number of optimizer steps, so the same tokens in each on average.
        batch = -(-len(examples) // len(ours)) if real else len(examples)
        most_rows = TRAINER_ROWS if real else max(1, options.peer_micro_tokens // options.seq_len)
        accumulation = -(-batch // most_rows)
        job = {"model": str(model), "examples": examples, "epochs": 1 if real else options.steps}
        job |= {"micro_batch": round(batch / accumulation), "accumulation": accumulation}
        (scratch / "job.json").write_text(json.dumps(job))
        command = [Path(__file__).with_name("peers.py"), peer, scratch]
        if steps := measure(command, scratch / f"{peer}.jsonl", most_steps)[0]:
            show(peer, steps)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--shape", choices=SHAPES, default="3b" if ON_GPU else "135m")
    parser.add_argument("--documents", type=int, default=1, help="packed in each of a shape's rows")
    parser.add_argument("--models", type=Path, help="a folder in which to keep the shapes' weights for next time")
    parser.add_argument("--model", help="a real model instead of a shape; needs --data")
    parser.add_argument("--data")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384 if ON_GPU else 2048], help="in a step")
    parser.add_argument("--steps", type=int, default=7, help="of a shape, with the two of warm-up")
    parser.add_argument("--seq-len", type=int, default=2048 if ON_GPU else 1024)
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=[])
    parser.add_argument("--peer-micro-tokens", type=int, default=8192 if ON_GPU else 2048)
    options, flags = parser.parse_known_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together")
    if (options.data or options.documents > 1) and set(options.peers) - {"trainer"}:
        parser.error("only the trainer takes examples of several lengths")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_model(Path(options.models or folder, options.shape), options.shape)
        for tokens in options.tokens:
            with tempfile.TemporaryDirectory() as scratch:
                rows = options.shape, tokens // options.seq_len, options.seq_len, options.documents
                data = options.data or write_rows(Path(scratch, "rows.jsonl"), *rows)
                compare(model, data, tokens, options, flags, Path(scratch))


if __name__ == "__main__":
    main()
