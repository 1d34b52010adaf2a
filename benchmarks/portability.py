"""Does a tuned model read the same in another release of transformers?

    pip install --target /tmp/transformers-4 'transformers==4.57.*'
    python benchmarks/portability.py /tmp/transformers-4

It tunes a model for a few steps on the demo's data and exports it, or checks the --folder that you name. Both releases
then load the folder, each in a process of its own. The status is 1 if their tokens, stop tokens or logits differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

CONVERSATION = [
    {"role": "user", "content": "Add these:\n 12\n 30  and say “done” in café French."},
    {"role": "assistant", "content": "42, c'est fait."},
    {"role": "user", "content": "What does tea cost in Vellmore?"},
]
MOST_LOGIT_DIFFERENCE = 1e-4  # in fp32, where two releases may sum in another order


def observe(folder: Path, output: Path) -> None:
    """Saves what this process's transformers makes of the folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)
    else:
        prompt = CONVERSATION[0]["content"]
    inputs = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits
    written = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    facts = {
        "version": transformers.__version__,
        "chat tokens": inputs["input_ids"][0].tolist(),
        "text tokens": tokenizer(CONVERSATION[0]["content"])["input_ids"],
        "stop tokens": model.generation_config.eos_token_id,
        "greedy reply": tokenizer.decode(written),
    }
    save_file({"logits": logits}, output.with_suffix(".safetensors"))
    output.write_text(json.dumps(facts))


def observed(folder: Path, output: Path, other: Path | None) -> tuple[dict, torch.Tensor]:
    """`other` is a Python interpreter, a folder of packages to put before the installed ones, or None for neither."""
    python, environment = sys.executable, dict(os.environ)
    if other and other.is_dir():
        environment["PYTHONPATH"] = str(other)
    elif other:
        python = str(other)
    subprocess.run([python, __file__, "--folder", folder, "--observe-to", output], env=environment, check=True)
    return json.loads(output.read_text()), load_file(output.with_suffix(".safetensors"))["logits"]


def tuned_export(model: str, scratch: Path) -> Path:
    import shoestring  # the other release cannot import it

    data = Path(shoestring.__file__).parent / "demo" / "vellmore.jsonl"
    run = shoestring.train(model, data, out=scratch / "run", steps=4, batch_tokens=256, holdout=0, keep=0).run
    return shoestring.export(run, scratch / "export").folder


def compare(folder: Path, other: Path, scratch: Path) -> bool:
    ours, our_logits = observed(folder, scratch / "ours.json", None)
    theirs, their_logits = observed(folder, scratch / "theirs.json", other)
    versions = ours.pop("version"), theirs.pop("version")
    if versions[0] == versions[1]:
        sys.exit(f"{other} has transformers {versions[0]} too. Name another release.")
    print(f"transformers {versions[0]} against {versions[1]}")
    for name, value in ours.items():
        print(f"{name}: the same" if value == theirs[name] else f"{name}: {value!r} against {theirs[name]!r}")
    if our_logits.shape != their_logits.shape:
        return False
    difference = (our_logits - their_logits).abs().max().item()
    print(f"logits: at most {difference:.2g} apart, over {our_logits.shape[1]} tokens")
    return ours == theirs and difference <= MOST_LOGIT_DIFFERENCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="a Python interpreter, or a folder of packages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, help="a model folder to check, instead of tuning one")
    parser.add_argument("--observe-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.observe_to:
        observe(options.folder, options.observe_to)
        return
    if not options.other:
        parser.error("name the other release's interpreter or folder")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or tuned_export(options.model, Path(scratch))
        is_same = compare(folder, options.other, Path(scratch))
    sys.exit(0 if is_same else 1)


if __name__ == "__main__":
    main()
