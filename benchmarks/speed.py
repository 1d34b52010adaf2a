"""Time `shoestring train` beside its peers, on the same weights and data, each in a process of its own.

    python benchmarks/speed.py --shape 8b --gpu-memory 23GiB --peers
    python benchmarks/speed.py --shape 3b --gpu-memory 12GiB --tokens 4096 16384 65536 --peers zero2 zero3-reflow
    python benchmarks/speed.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.json

A shape has random weights and learns one batch of random tokens: speed is the median step after two of warm-up.
Real data is one epoch: speed is its scored tokens over the time of all its steps. Other flags go to shoestring.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peers import LEARNING_RATE, PEERS
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import shoestring

ON_GPU = torch.cuda.is_available()
STEPS, WARM_UP_STEPS = 7, 2
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (128, 256, 4, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "3b": (4096, 11008, 14, 32, 32, 32000),
    "6b": (4096, 11008, 28, 32, 32, 32000),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}


def write_model(folder, shape):
    config = LlamaConfig(**dict(zip(SIZES, SHAPES[shape], strict=True)), max_position_embeddings=32768, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="2GB")
    torch.cuda.empty_cache()
    words = Tokenizer(models.WordLevel({"<eos>": 0} | {f"w{n}": n for n in range(1, config.vocab_size)}, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)
    return folder


def write_rows(path, shape, rows, seq_len):
    rng = random.Random(rows)
    texts = (" ".join(f"w{rng.randrange(1, SHAPES[shape][-1])}" for _ in range(seq_len - 1)) for _ in range(rows))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def measure(command, metrics):
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        print(done.stderr[-2000:], file=sys.stderr)
        return None
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def speed(steps, whole_epoch):
    if whole_epoch:
        return sum(step["scored_tokens"] for step in steps) / sum(step["seconds"] for step in steps)
    return statistics.median(step["tokens"] / step["seconds"] for step in steps[WARM_UP_STEPS:])


def compare(model, data, tokens, options, flags, scratch):
    real = options.data is not None
    common = {"seq_len": options.seq_len, "batch_tokens": tokens, "holdout": 0}
    settings = common | {"lr": LEARNING_RATE, "schedule": "constant", "warmup": 0, "keep": 0}
    settings |= {"epochs": 1} if real else {"steps": STEPS, "compile": "on"}
    (scratch / "settings.json").write_text(json.dumps(settings))
    ours = ["-m", "shoestring", "train", model, data, "--out", scratch / "run", "--config", scratch / "settings.json"]
    results = {"shoestring": measure([*ours, *flags], scratch / "run" / "metrics.jsonl")}
    if not results["shoestring"]:
        sys.exit("shoestring failed")
    examples = [
        (ids.tolist(), scored.tolist()) for _, ids, scored in shoestring.preview(model, data, **common).examples()
    ]
    (scratch / "examples.json").write_text(json.dumps(examples))
    # The same number of optimizer steps, so the same tokens in each on average.
    batch, epochs = (-(-len(examples) // len(results["shoestring"])), 1) if real else (len(examples), STEPS)
    micro_batch = batch if real else min(batch, max(1, options.peer_micro_tokens // options.seq_len))
    for peer in options.peers:
        command = [
            Path(__file__).with_name("peers.py"),
            peer,
            model,
            scratch,
            micro_batch,
            batch // micro_batch,
            epochs,
        ]
        results[peer] = measure(command, scratch / f"{peer}.jsonl")
    print(f"\n{f'{tokens:,} tokens a step':24}  tokens/s  ours/this  first loss  last loss  GPU GiB  RAM GiB")
    for name, steps in results.items():
        if not steps:
            print(f"{name:24}failed")
            continue
        ratio, last = speed(results["shoestring"], real) / speed(steps, real), steps[-1]
        print(
            f"{name:24}{speed(steps, real):>10,.0f}{ratio:>11.2f}{steps[0]['loss']:>12.4f}{last['loss']:>11.4f}"
            f"{last['gpu_bytes'] / 2**30:>9.1f}{last['host_bytes'] / 2**30:>9.1f}"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--shape", choices=SHAPES, default="3b" if ON_GPU else "135m")
    parser.add_argument("--model", help="a real model instead of a shape; needs --data")
    parser.add_argument("--data")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384 if ON_GPU else 2048], help="in a step")
    parser.add_argument("--seq-len", type=int, default=2048 if ON_GPU else 1024)
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=["zero3-reflow" if ON_GPU else "trainer"])
    parser.add_argument("--peer-micro-tokens", type=int, default=8192 if ON_GPU else 2048)
    options, flags = parser.parse_known_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_model(Path(folder, "model"), options.shape)
        for tokens in options.tokens:
            with tempfile.TemporaryDirectory() as scratch:
                rows = tokens // options.seq_len
                data = options.data or write_rows(Path(scratch, "rows.jsonl"), options.shape, rows, options.seq_len)
                compare(model, data, tokens, options, flags, Path(scratch))


if __name__ == "__main__":
    main()
