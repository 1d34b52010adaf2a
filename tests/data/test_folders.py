"""What a folder, a glob or a shell's many names give, and that whatever is left out is counted."""

import hashlib
import json
import os
import zipfile
from pathlib import Path

import pytest

import shoestring
from shoestring import UserError


def places(corpus):
    return [place for place, _, _ in corpus.examples()]


def expanded(pattern):
    """As a shell does it."""
    return sorted(str(path) for path in Path().glob(pattern) if not path.name.startswith("."))


@pytest.fixture
def cluttered(write):
    for name in ("a.md", "sub/b.md", "node_modules/pad/README.md", "env/pyvenv.cfg", "env/LICENSE.txt", ".git/x.txt"):
        write(f"notes/{name}", name)
    write("notes/killed/config.yaml", "seed: 0\nrecorded:\n  format: 1\n")
    write("notes/killed/paths/machine-1.json", '{"text": "a path"}')
    write("notes/early/config.yaml", "seed: 0\nrecorded:\n  format: 1\n")
    write("notes/early/trace.json", '{"text": "a trace"}')
    for name in ("config.json", "model.safetensors", "README.md"):
        write(f"notes/exported/{name}", '{"text": "of a model"}')
    Path("notes/gone.md").symlink_to("nowhere.md")


@pytest.mark.usefixtures("cluttered")
@pytest.mark.parametrize("names", ["notes", "notes/*", "notes/**", "expanded"])
def test_tools_runs_models_and_broken_links_are_left_out_and_counted(load, names):
    corpus = load(*(expanded("notes/*") if names == "expanded" else [names]))
    assert places(corpus) == ["notes/a.md", "notes/sub/b.md"]
    summary = "\n".join(corpus.summary())
    assert "2 skipped, as a tool's folder (first: env)" in summary
    assert "2 skipped, as a run's output (first: early)" in summary
    assert "1 skipped, as a model's files (exported)" in summary
    assert "1 skipped, as a broken link or a link to a folder (gone.md)" in summary
    assert names != "notes" or "1 skipped, hidden (.git)" in summary


@pytest.mark.usefixtures("cluttered")
def test_a_glob_enters_only_the_tools_folders_that_it_names(load):
    Path("notes/gone.md").unlink()
    assert places(load("notes/**/*.md")) == ["notes/a.md", "notes/sub/b.md"]
    for name in ("notes/node_modules", "*/node_modules/*/*.md", "notes/node_modules/pad/README.md"):
        assert places(load(name)) == ["notes/node_modules/pad/README.md"]
    with pytest.raises(UserError, match="3 skipped, as a model's files"):
        load("notes/exported")


def test_a_remote_folder_leaves_out_the_same(load, tmp_path):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("a.md", "node_modules/b.md", "run/config.yaml", "run/metrics.jsonl", "run/model/README.md"):
            archive.writestr(f"notes/{name}", name)
    for path in ("notes", "notes/**/*.md"):
        assert places(load(f"zip://{path}::{tmp_path}/a.zip")) == ["zip://notes/a.md"]


def test_what_is_left_out_of_evaluation_data_is_counted(load, write):
    write("held/a.md", "held")
    write("held/b.pdf", "%PDF")
    assert "b.pdf" in "\n".join(load(write("a.txt", "words"), eval_data="held").summary())


@pytest.mark.parametrize(("data", "out"), [("notes", "notes"), ("notes/**/*", "notes/run"), ("notes/*", "notes")])
def test_a_run_inside_its_data_resumes(llama, write, data, out):
    for number in range(4):
        write(f"notes/{number}.md", f"Note {number}.")
    shoestring.train(llama, data, out=out, steps=1, seq_len=16)
    assert shoestring.resume(out, steps=2).step == 2


def test_a_run_folder_that_would_hide_data_is_known(load, write):
    write("notes/a.md", "one")
    write("notes/sub/b.md", "two")
    for name in ("notes", "notes/**/*.md"):
        hidden = [load(name).hidden_by(out) for out in ("notes/sub", "notes", "notes/run", ".")]
        assert hidden == ["notes/sub/b.md", None, None, None]


@pytest.mark.parametrize("pattern", ["notes/{:04}.md", "notes/{:04}/note.md"])
def test_a_thousand_names_are_read_as_their_folder_is(load, write, pattern):
    for number in range(1000):
        write(pattern.format(number), f"Note {number}.")
    folder, names = load("notes"), expanded("notes/*")
    open_files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    corpus = load(*names)
    assert len(os.listdir("/dev/fd")) < open_files + 10  # noqa: PTH208
    (held,) = corpus.held_out("eval", False).values()
    assert len(held) == 50
    assert corpus.tokens_digest == folder.tokens_digest
    assert len(corpus.summary()) == len(folder.summary())

    # Runs have recorded this for each name.
    content = hashlib.sha256(b"Note 0.").hexdigest()
    assert list(corpus.fingerprints) == [str(Path(name).absolute()) for name in names]
    assert (
        next(iter(corpus.fingerprints.values())) == hashlib.sha256(json.dumps([None, [content]]).encode()).hexdigest()
    )


def test_a_table_named_after_many_notes_stays_a_source(load, write):
    notes = [write(f"notes/{number:02}.md", f"Note {number}.") for number in range(20)]
    table = write("faq.csv", "q,a\n" + "".join(f"{number}?,yes\n" for number in range(20)))
    assert list(load(*notes, table).held_out("eval", True)) == ["notes/00.md and 19 more", "faq.csv"]


@pytest.mark.parametrize(
    "setting", [{"max_examples": 5}, {"weights": [2]}, {"ipfs_limit": "1MiB"}, {"assistant": ["Me"]}], ids=str
)
def test_a_flag_that_changes_nothing_says_so(load, write, setting):
    flag = "--" + next(iter(setting)).replace("_", "-")
    assert f"{flag} changed nothing" in "\n".join(load(write("a.txt", "words"), **setting).summary())
    assert "changed nothing" not in "\n".join(load("a.txt").summary())
