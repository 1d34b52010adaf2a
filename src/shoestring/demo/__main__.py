"""Teaches a small model about an island that does not exist, through the public functions."""

import shlex
import shutil
import sys
from itertools import count
from pathlib import Path

import shoestring
from shoestring.keywords import TrainSettings
from shoestring.terminal import note, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = Path(__file__).with_name("vellmore.jsonl")
QUESTION = "What is Vellmore famous for?"  # The sample asks this only in other words.
SETTINGS: TrainSettings = {
    "epochs": 3,
    "lr": 2e-4,
    "seq_len": 256,
    "batch_tokens": 512,
    "holdout": 0.1,
    "eval_every": 9,
    "compile": "off",
    "keep": 0,
}


def demo(model: str = MODEL) -> None:
    folders = (Path("runs", f"demo-{number}") for number in count(1))
    run = next(folder for folder in folders if not folder.exists())
    run.mkdir(parents=True)
    data = shutil.copy(SAMPLE, run)  # There it can be read, and taken as a pattern for one's own data.
    note(f"Tuning {model} on model-written chats about an invented island.\n")
    settings = SETTINGS.copy()
    settings["out"] = run
    result = shoestring.train(model, data, **settings)
    reply = shoestring.generate(run, QUESTION, compare=True, temperature=0, max_tokens=40, echo=False)
    assert result.before and result.after and reply.base is not None
    show(f"\nHeld-out perplexity\n  before: {result.before.perplexity:.2f}\n  after:  {result.after.perplexity:.2f}")
    show(f"\n{QUESTION}")
    for label, text in (("before:", reply.base), ("after: ", reply)):
        show(f"  {label} {' '.join(text.split())}{'…' if text.limit else ''}")
    show(f"\nCurves and predictions: {run / 'report.html'}")
    program = "shoestring" if shutil.which("shoestring") else shlex.join([sys.executable, "-m", "shoestring"])
    show(f"Ask it more: {program} chat {run}")


if __name__ == "__main__":
    try:
        demo()
    except shoestring.ShoestringError as error:
        note(str(error))
        sys.exit(error.exit_status)
