"""Time `eval`, `generate` and `export` on a real model, beside plain transformers doing the same job.

    python benchmarks/using.py HuggingFaceTB/SmolLM2-135M-Instruct wiki.txt chats.json

Each time includes loading the model. The peer scores one example at a time in fp32, so it has no padding either, and
is given its tokens for nothing.
"""

import argparse
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import shoestring
from shoestring.terminal import notes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = "Write a long story about a lighthouse."


@torch.no_grad()
def plain_loss(name, examples):
    model, summed = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE), 0.0
    for ids, scored in examples:
        ids, scored = (torch.tensor(array, device=DEVICE)[None] for array in (ids, scored))
        summed += model(ids, labels=ids.masked_fill(~scored, -100), use_cache=False).loss.item() * scored.sum().item()
    return summed / sum(scored.sum() for _, scored in examples)


def plain_reply(name, tokens):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    turns = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
    written = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


def plain_export(name, folder):
    AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def compare(job, ours, theirs):
    """Prints the times, and returns the two results."""
    started = time.perf_counter()
    our_result, between, their_result, ended = ours(), time.perf_counter(), theirs(), time.perf_counter()
    our_seconds, their_seconds = between - started, ended - between
    print(f"{job}: {our_seconds:.1f} s against {their_seconds:.1f} s, {their_seconds / our_seconds:.2f}x", flush=True)
    return our_result, their_result


def compare_eval(name, data):
    examples = [(ids, scored) for _, ids, scored in shoestring.preview(name, data, holdout=0).examples()]
    job = f"eval {data}, {sum(len(ids) for ids, _ in examples):,} tokens"
    losses = compare(job, lambda: shoestring.eval(name, data).loss, lambda: plain_loss(name, examples))
    print("    loss {:.5f} against {:.5f}".format(*losses))


def compare_generate(name, tokens):
    greedy = {"max_tokens": tokens, "temperature": 0, "repetition_penalty": 1, "echo": False}
    replies = compare(
        f"generate {tokens}", lambda: shoestring.generate(name, PROMPT, **greedy), lambda: plain_reply(name, tokens)
    )
    print("    the same text" if len({reply.strip() for reply in replies}) == 1 else "    different texts")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="one with a chat template")
    parser.add_argument("data", nargs="+")
    options = parser.parse_args()
    notes.quiet = True
    logging.disable_progress_bar()
    shoestring.generate(options.model, PROMPT, max_tokens=1, echo=False)  # so that neither pays for the imports
    for data in options.data:
        compare_eval(options.model, data)
    for tokens in (16, 256):
        compare_generate(options.model, tokens)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = f"{folder}/ours", f"{folder}/theirs"
        compare("export", lambda: shoestring.export(options.model, ours), lambda: plain_export(options.model, theirs))


if __name__ == "__main__":
    main()
