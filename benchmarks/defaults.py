"""Whether the default rate, batch and run length lower the held-out loss, on any files or folders.

    python benchmarks/defaults.py notes/ faq.csv --tokens 30000 --first 100 faq.csv

Each source is cut to its first examples, about `--tokens` in all, and trained on alone, smallest first. No setting that
affects learning is given. A run has overfitted if "after" is well above "lowest", its best evaluation along the way.
"""

import argparse
import bisect
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

import shoestring
from shoestring.config import Config
from shoestring.config.settings import DataConfig
from shoestring.data.corpus import prepare
from shoestring.run_dir import RunFolder

COLUMNS = ("Data", "Tokens", "Steps", "Batch", "Rate", "Before", "After", "Lowest")
EVAL_EVERY = 10


def cut_to(source: str, most_tokens: int, model: str, examples: int | None = None) -> tuple[int, int | None]:
    """The tokens that are left and the --max-examples that leaves them: `examples`, or as many as fit."""
    tokenizer, context_tokens = (
        AutoTokenizer.from_pretrained(model),
        AutoConfig.from_pretrained(model).max_position_embeddings,
    )

    def lengths(count: int | None):
        corpus = prepare([source], tokenizer, DataConfig(max_examples=count), seed=0, context_tokens=context_tokens)
        return corpus.parts[0].examples["length"]

    if examples is None and (whole := lengths(None)).sum() > most_tokens:
        # Searched for, since a text's examples are as long as a row, and less data has shorter rows.
        examples = max(1, bisect.bisect(range(1, len(whole)), most_tokens, key=lambda count: lengths(count).sum()))
    return int(lengths(examples).sum()), examples


def trial(source: str, examples: int | None, model: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        result = shoestring.train(model, source, out=run.path, max_examples=examples, keep=0, eval_every=EVAL_EVERY)
        settled = Config.load(run.config_file)
        lines = run.metrics()
    lowest = min((line for line in lines if "eval_loss" in line), key=lambda line: line["eval_loss"])
    return [
        str(result.step),
        f"{settled.data.batch_tokens:,}",
        f"{settled.learning.lr:.1e}",
        f"{result.before.loss:.3f}",
        f"{result.after.loss:.3f}",
        f"{lowest['eval_loss']:.3f} at step {lowest['step']}",
    ]


def print_row(cells) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="*", help="files or folders")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=30_000, help="the most to take from a source")
    parser.add_argument(
        "--first",
        nargs=2,
        action="append",
        default=[],
        metavar=("N", "SOURCE"),
        help="also try a source's first N examples",
    )
    args = parser.parse_args()
    asked = [(source, None) for source in args.sources] + [(source, int(count)) for count, source in args.first]
    cuts = [(*cut_to(source, args.tokens, args.model, examples), source) for source, examples in asked]
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for tokens, examples, source in sorted(cuts, key=lambda cut: cut[0]):
        name = Path(source).name + (f", first {examples} examples" if examples else "")
        print_row([name, f"{tokens:,}", *trial(source, examples, args.model)])


if __name__ == "__main__":
    main()
