"""What the commands print: each one's result, replies as they are written, and the chat's prompt.

Results go to stdout and remarks on them to stderr, so that a result can be piped. Importing this needs no torch.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import yaml

from shoestring.errors import UserError
from shoestring.run_dir import RunFolder
from shoestring.terminal import inert, note, show, show_table, size

if TYPE_CHECKING:
    from shoestring.contrib.foreign_config import Imported
    from shoestring.data.corpus import Corpus
    from shoestring.exporting import Export
    from shoestring.generation import Reply, TextGenerator
    from shoestring.planner.report import PlanEstimate
    from shoestring.training.evaluate import Evaluation, Score
    from shoestring.training.trainer import Result

_SHOWN_EXAMPLES = 3
_SHOWN_TOKENS = 200
_SCORE_FIGURES = ("loss", "perplexity", "accuracy", "tokens")
_CHAT_HELP = "/clear starts again. Ctrl-C stops a reply. /exit or Ctrl-D leaves."


def show_result(function: str, result: Any, as_json: bool) -> None:
    """Prints what the public function of that name returned. `generate` and `chat` have printed theirs already."""
    match function:
        case "train" | "resume":
            _show_run(result)
        case "plan" if as_json:
            show(json.dumps(result.as_json()))
        case "plan":
            _show_plan(result)
        case "preview" if as_json:
            _show_examples_as_json(result)
        case "preview":
            _show_preview(result)
        case "eval" if as_json:
            sources = {name: _figures(score) for name, score in result.sources.items()}
            show(json.dumps(_figures(result) | {"sources": sources}))
        case "eval":
            _show_evaluation(result)
        case "export":
            _show_export(result)
        case "import_config":
            _show_imported(result)


def answer(generators: Mapping[str, TextGenerator], prompt: str, echo: bool) -> Reply:
    """Returns the tuned model's reply, with the base model's as its `base` when the two are compared.

    With `echo` the replies are printed as they are written: in two columns on a terminal, or else one after the other.
    """
    is_comparing = len(generators) > 1
    if not echo:
        replies = {name: generator.reply(prompt) for name, generator in generators.items()}
    elif is_comparing and sys.stdout.isatty() and not generators["tuned"].swap_with:
        replies = _stream_side_by_side(generators, prompt)
    else:
        replies = _stream_in_turn(generators, prompt)
    for name, reply in replies.items():
        if echo and reply.limit:
            subject = f"The {name} reply" if is_comparing else "The reply"
            note(f"{subject} was cut short by {reply.limit}.")
    replies["tuned"].base = replies.get("base")
    return replies["tuned"]


def answer_separately(generators: Mapping[str, TextGenerator], prompts: Sequence[str], echo: bool) -> list[Reply]:
    """Returns the reply that each prompt would get alone, loading each model only once."""
    for generator in generators.values():
        generator.check_prompts(prompts)  # A prompt that is too long must not cost the replies before it.

    if len(prompts) > 1 and generators["tuned"].swap_with:
        # Only one of the models fits in memory, so each answers all the prompts in its turn.
        replies_of = {}
        for name, generator in generators.items():
            if echo:
                show(f"[{name}]")
            replies_of[name] = _answer_each({"tuned": generator}, prompts, echo)
        for reply, base_reply in zip(replies_of["tuned"], replies_of["base"], strict=True):
            reply.base = base_reply
        return replies_of["tuned"]
    return _answer_each(generators, prompts, echo)


def converse(generators: Mapping[str, TextGenerator], echo: bool) -> list[Reply]:
    """Answers each line of standard input until it ends or says /exit, and returns the replies."""
    for generator in generators.values():
        if not generator.swap_with:
            generator.load()  # The wait comes before anyone types.
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (It gives `input` line editing and history.)
        note(_CHAT_HELP)
    marker = "> " if is_typed and sys.stdout.isatty() else ""

    replies: list[Reply] = []
    while True:
        try:
            line = input(marker).rstrip("\r")
        except EOFError:
            return replies
        command = line.strip()
        if command == "/exit":
            return replies
        if command == "/clear":
            for generator in generators.values():
                generator.turns = []
        elif is_typed and re.fullmatch(r"/[a-z?]+", command):  # This is another program's command, such as /quit.
            note(_CHAT_HELP)
        elif command:
            try:
                replies.append(answer(generators, line, echo))
            except (UserError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                show("")
                note(str(error) or "Stopped. The model will not remember that turn.")


def _answer_each(generators: Mapping[str, TextGenerator], prompts: Sequence[str], echo: bool) -> list[Reply]:
    replies = []
    for prompt in prompts:
        for generator in generators.values():
            generator.reset()
        replies.append(answer(generators, prompt, echo))
    return replies


def _stream_in_turn(generators: Mapping[str, TextGenerator], prompt: str) -> dict[str, Reply]:
    replies = {}
    for name, generator in generators.items():
        if len(generators) > 1:
            show(f"[{name}]")
        replies[name] = generator.reply(prompt, partial(show, end=""))
        show("")
    return replies


def _stream_side_by_side(generators: Mapping[str, TextGenerator], prompt: str) -> dict[str, Reply]:
    from rich.console import Console
    from rich.live import Live
    from rich.table import Column, Table
    from rich.text import Text

    for generator in generators.values():
        generator.load()  # Its progress bar would otherwise draw over the table.
    texts = {name: Text() for name in generators}
    columns = [Column(name, ratio=1, overflow="fold") for name in generators]
    table = Table(*columns, expand=True, show_edge=False)
    table.add_row(*texts.values())

    def append(name: str, piece: str) -> None:
        texts[name].append(inert(piece))
        live.refresh()

    with Live(table, console=Console(), auto_refresh=False) as live:
        return {name: generator.reply(prompt, partial(append, name)) for name, generator in generators.items()}


def _show_run(result: Result) -> None:
    from shoestring.training.trainer import resume_command

    if not result.is_main:
        return
    if result.before and result.after:
        # The scores are paired by position, because a source that has moved since step 0 has another name.
        names = list(result.before.sources)
        before = list(result.before.sources.values())
        after = list(result.after.sources.values())
        if len(names) > 1:
            names.append("all")
            before.append(result.before)
            after.append(result.after)
        rows = [("held-out perplexity", "before", "after")]
        for name, first, last in zip(names, before, after, strict=True):
            rows.append((name, f"{first.perplexity:.2f}", f"{last.perplexity:.2f}"))
        show_table(rows)
    if result.test:
        show(f"Test perplexity {result.test.perplexity:.2f}")
    folder = RunFolder(result.run)
    if not result.finished:
        show(f"The time limit stopped it at step {result.step}. Continue with: {resume_command(folder)}")
    show(f"Model in {result.model}. Try it: {folder.command('chat')}")


def _show_plan(estimate: PlanEstimate) -> None:
    show("\n".join(estimate.lines()))
    if not estimate.fits:
        show(estimate.refusal())
    elif estimate.hardware.present:
        show("It fits.")
    else:
        show(f"It fits. That machine also needs {size(estimate.run_folder_bytes)} of disk for the run folder.")


def _show_preview(corpus: Corpus) -> None:
    from shoestring.dry_run import ChunkedCorpus

    show("\n".join(corpus.summary()))
    for place, text in corpus.samples(_SHOWN_EXAMPLES, _SHOWN_TOKENS):
        show(f"\n{place}\n{text}")
    for place, text in corpus.samples(1, _SHOWN_TOKENS, "eval"):
        show(f"\n{place}, held out\n{text}")
    for place, text in corpus.samples(1, _SHOWN_TOKENS, "test"):
        show(f"\n{place}, kept for the final test\n{text}")
    if isinstance(corpus, ChunkedCorpus):
        for place, ids, _ in islice(corpus.examples(), _SHOWN_EXAMPLES):
            show(f"\n{place}, in the guide's chunks of {corpus.chunk_tokens} tokens\n{corpus.in_chunks(ids.tolist())}")


def _show_examples_as_json(corpus: Corpus) -> None:
    from shoestring.dry_run import ChunkedCorpus

    note("\n".join(corpus.sources_summary(with_splits=True)))
    for place, ids, scored in corpus.examples():
        line = {"source": place, "ids": ids.tolist(), "scored": scored.tolist()}
        if isinstance(corpus, ChunkedCorpus):
            line["chunk_starts"] = list(range(0, len(ids), corpus.chunk_tokens))
        show(json.dumps(line))


def _show_evaluation(evaluation: Evaluation) -> None:
    scores = dict(evaluation.sources)
    if len(scores) > 1:
        scores["all"] = evaluation
    rows = [("", *_SCORE_FIGURES)]
    for name, score in scores.items():
        figures = (f"{score.loss:.4f}", f"{score.perplexity:.2f}", f"{score.accuracy:.1%}", f"{score.tokens:,}")
        rows.append((name, *figures))
    show_table(rows)


def _figures(score: Score) -> dict[str, Any]:
    return {name: getattr(score, name) for name in _SCORE_FIGURES}


def _show_export(result: Export) -> None:
    if result.format == "hf":
        show(f"Model in {result.folder}. transformers loads its weights, tokenizer and stop tokens as written.")
    else:
        show(f"Model in {result.folder}, in the {result.format} format. Its weights read back as written.")
    if result.url:
        show(f"Pushed to {result.url}")


def _show_imported(result: Imported) -> None:
    note(f"Read as a {result.trainer} config.")
    width = max(len(key) for key in result.verdicts)
    for key, verdict in result.verdicts.items():
        note(f"{key:{width}}  {verdict}")
    for line in result.added:
        note(f"Added {line}")
    note("Save the settings to a file, then: shoestring train MODEL DATA --out RUN --config FILE")
    show(yaml.safe_dump(result.settings, sort_keys=False), end="")
