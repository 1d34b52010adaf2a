"""Time and peak memory of preparing data, cold and from the cache, beside `datasets.map`.

    python benchmarks/prepare_data.py corpus.txt --megabytes 100 1000 --peers

The lines of any text file are repeated up to each size, as JSONL, as conversations or as one text file. Every figure
comes from a process of its own. "seconds" starts once the tokenizer is loaded; "whole" is the process from its start.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENDINGS = {"jsonl": ".jsonl", "chat": ".jsonl", "text": ".txt"}


def write_data(sample: Path, path: Path, kind: str, size_bytes: int) -> None:
    lines = itertools.cycle([line for line in sample.read_text("utf-8").splitlines() if line.strip()])
    with path.open("wb") as file:
        while file.tell() < size_bytes:
            if kind == "chat":
                record = {"messages": [{"role": role, "content": next(lines)} for role in ("user", "assistant") * 2]}
            else:
                record = {"text": next(lines)}
            file.write((record["text"] if kind == "text" else json.dumps(record)).encode() + b"\n")


def with_shoestring(path: str, tokenizer) -> int:
    from shoestring.config.settings import DataConfig
    from shoestring.data.corpus import prepare

    corpus = prepare([path], tokenizer, DataConfig(), seed=0, context_tokens=None)
    corpus.summary()
    corpus.batches(can_pack=True).batch_at(0)
    return sum(len(part.cache.tokens) for part in corpus.parts)


def with_datasets(path: str, tokenizer, processes: int | None) -> int:
    """Only loads and tokenizes: no masks, no splitting and no packing."""
    import datasets
    import pyarrow.compute

    def tokenize(batch):
        if "messages" in batch:
            return {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
        return {"ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

    rows = datasets.load_dataset("text" if path.endswith(".txt") else "json", data_files=path, split="train")
    rows = rows.map(tokenize, batched=True, num_proc=processes, remove_columns=rows.column_names)
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["ids"])).as_py()


def measure(tool: str, path: str, model: str) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    if tool.startswith("shoestring"):
        tokens = with_shoestring(path, tokenizer)
    else:
        tokens = with_datasets(path, tokenizer, os.cpu_count() if "num_proc" in tool else None)
    peak_kib = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([time.perf_counter() - start, peak_kib / 2**20, tokens]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100])
    parser.add_argument("--kinds", nargs="+", choices=ENDINGS, default=["jsonl", "text"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers", action="store_true", help="also time datasets.map")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, str(options.sample), options.model)
        return
    tools = ["shoestring", "shoestring, cached"] + ["datasets.map", "datasets.map, num_proc"] * options.peers
    print(f"{'data':14}{'tool':24}{'seconds':>8}{'whole':>8}{'peak GiB':>10}{'tokens':>13}")
    for megabytes, kind in itertools.product(options.megabytes, options.kinds):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data" + ENDINGS[kind])
            write_data(options.sample, path, kind, megabytes * 10**6)
            for number, tool in enumerate(tools):
                caches = {"SHOESTRING_CACHE": folder, "HF_DATASETS_CACHE": f"{folder}/{number}"}
                command = [sys.executable, __file__, str(path), "--model", options.model, "--measure", tool]
                start = time.perf_counter()
                done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
                if done.returncode:
                    sys.exit(done.stderr)
                seconds, peak_gib, tokens = json.loads(done.stdout)
                figures = f"{seconds:8.1f}{time.perf_counter() - start:8.1f}{peak_gib:10.2f}{tokens:13,}"
                print(f"{f'{megabytes} MB {kind}':14}{tool:24}{figures}", flush=True)


if __name__ == "__main__":
    main()
