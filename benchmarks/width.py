"""Time every command on every kind of model, as a command and as a Python call, on a small and a large input.

    python benchmarks/width.py TEXT_FILE

The models are small and random, so that what is timed is shoestring's own work. The small input is the text's first
20 kB and the large one its first 1 MB; `eval` scores a twentieth of each. "start" is the time until a second run on
the same data begins step 1, and "load" that of a process that imports torch and loads the model with transformers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shoestring
from shoestring.terminal import notes
from shoestring.training import checkpoint

LLAMA = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "head_dim": 32}
FAMILIES = {
    "llama": LLAMA,
    "gptj": {"n_embd": 128, "n_layer": 4, "n_head": 4, "rotary_dim": 16},
    "qwen3": LLAMA,
    "gemma3_text": LLAMA,
    "mixtral": LLAMA | {"num_local_experts": 4},
}
TRAINING = {"steps": 4, "seq_len": 256, "batch_tokens": 512, "holdout": 0, "compile": "off"}


def write_models(folder, tokenizer):
    """Returns each kind's model and the settings that it needs."""
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    for family, sizes in FAMILIES.items():
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **tokens)).save_pretrained(
            folder / family
        )
        tokenizer.save_pretrained(folder / family)
    kinds = {family: (folder / family, {}) for family in FAMILIES}
    h3 = {"from_scratch": True, "tokenizer": folder / "llama"}
    return kinds | {
        "h3": ("h3:width=128,layers=4,heads=4,attention=2", h3),
        "chunked": (folder / "llama", {"guide": folder / "qwen3"}),
    }


def words(name, arguments, settings):
    flags = ([f"--{key.replace('_', '-')}", value][: 1 if value is True else 2] for key, value in settings.items())
    return [
        sys.executable,
        "-m",
        "shoestring",
        name,
        *map(str, arguments),
        *(str(word) for flag in flags for word in flag),
    ]


def as_command(name, *arguments, **settings):
    subprocess.run(words(name, arguments, settings), check=True, capture_output=True)


def as_call(name, *arguments, **settings):
    getattr(shoestring, name)(*arguments, **settings | ({"echo": False} if name == "generate" else {}))


def seconds(function, *arguments, **settings):
    started = time.perf_counter()
    function(*arguments, **settings)
    return time.perf_counter() - started


def time_commands(invoke, model, settings, data, scratch):
    run, sample = scratch / "run", scratch / "sample.txt"
    text = data.read_text()
    sample.write_text(text[: len(text) // 20])
    return {
        "preview": seconds(invoke, "preview", model, data, **settings),
        "plan": seconds(invoke, "plan", model, data, **settings),
        "train": seconds(invoke, "train", model, data, out=run, **TRAINING, **settings),
        "resume": seconds(invoke, "resume", run, steps=8),
        "eval": seconds(invoke, "eval", run, sample, seq_len=256),
        "generate": seconds(invoke, "generate", run, "Once", max_tokens=32),
        "export": seconds(invoke, "export", run, scratch / "export"),
    } | ({"saving": time_saving(model, settings, data, scratch)} if invoke is as_call else {})


def time_saving(model, settings, data, scratch):
    """The median checkpoint of a run that writes one at every step."""
    times, save = [], checkpoint.save_checkpoint
    with mock.patch.object(checkpoint, "save_checkpoint", lambda *arguments: times.append(seconds(save, *arguments))):
        as_call("train", model, data, out=scratch / "saving", save_every=1, **TRAINING, **settings)
    return statistics.median(times)


def time_start(model, data, scratch):
    as_command("preview", model, data)
    script = f"import torch, transformers; transformers.AutoModelForCausalLM.from_pretrained({str(model)!r})"
    load = seconds(subprocess.run, [sys.executable, "-c", script], check=True, capture_output=True)
    metrics, started = scratch / "started" / "metrics.jsonl", time.perf_counter()
    command = words(
        "train", [model, data], {"out": metrics.parent, "holdout": 0, "batch_tokens": 1024, "compile": "off"}
    )
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (metrics.exists() and "\n" in metrics.read_text()):
            time.sleep(0.01)
        elapsed = time.perf_counter() - started
        process.kill()
    start = elapsed - json.loads(metrics.read_text().splitlines()[0])["seconds"]
    print(f"{model}: --help {seconds(as_command, '--help'):.2f} s, start {start:.2f} s, load {load:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="for the tokenizer, and to time the start"
    )
    parser.add_argument("--commands-for", nargs="*", help="the kinds to time as commands too; by default all")
    options = parser.parse_args()
    notes.quiet = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        time_start(options.model, options.text, folder)
        print(f"{options.model}: saving {time_saving(options.model, {}, options.text, folder):.2f} s")
        kinds = write_models(folder, AutoTokenizer.from_pretrained(options.model))
        for size, characters in {"small": 20_000, "large": 1_000_000}.items():
            (data := folder / f"{size}.txt").write_text(options.text.read_text()[:characters])
            for kind, (model, settings) in kinds.items():
                commands = options.commands_for is None or kind in options.commands_for
                for invoke in (as_call, as_command)[: 1 + commands]:
                    times = time_commands(invoke, model, settings, data, Path(tempfile.mkdtemp(dir=folder)))
                    print(
                        f"{size:6}{kind:12}{invoke.__name__:11}",
                        *(f"{key} {value:.2f} " for key, value in times.items()),
                        flush=True,
                    )


if __name__ == "__main__":
    main()
