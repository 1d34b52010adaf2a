import json
from pathlib import Path

import pytest

from shoestring import UserError
from shoestring.config import Config

YAML = "data:\n  - café🙂.csv\nseq_len: 512\nlr: 3e-4\ncompile: off\n"
VALUES = {"data": ["café🙂.csv"], "seq_len": 512, "lr": 3e-4, "compile": "off"}
SAVED = {
    "clean": YAML,
    "windows": "\ufeff" + YAML.replace("\n", "\r\n"),
    "utf16": YAML.encode("utf-16"),
    "flags": YAML.replace("seq_len", "--Seq-Len"),
    "pasted": YAML.replace("lr: ", "lr:\xa0").replace("512", "512\t"),
    "json": json.dumps(VALUES),
    "json with tabs": json.dumps(VALUES, indent="\t"),
}
REFUSED = {
    "lr: 1\ndata:\n\t- a\n": "c.yaml:3: .*tab",
    "lr: 1\nLR: 2\n": "c.yaml:2: lr is set twice",
    "lr: 0,5\n": "c.yaml:1: lr cannot be '0,5'",
    "seq_len:512\n": "space after the colon",
    'out: "C:\\models"\n': "c.yaml:1: .*single quotes",
    "lr: 1\nout: \x1b\n": "c.yaml:2: .*control character",
    b"lr: 1\nout: caf\xe9\n": "c.yaml:2: .*UTF-8",
    "data: " + "[" * 10**5: "limit of 20 levels",
    "#" * 2**21: "limit of 1 MiB",
    "data: &a [*a]\n": "c.yaml:1: data cannot be",
    "[a]: 1\n": "must be a word",
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_the_settings_are_the_same(write, name):
    assert Config.load(write("c.yaml", SAVED[name])) == Config.load(**VALUES)


@pytest.mark.parametrize("content", REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_names_the_cause(write, content):
    with pytest.raises(UserError, match=REFUSED[content]):
        Config.load(write("c.yaml", content))


RELEASED_RUN = "model: base\ncheckpoint: last\nsteps: 11\nepochs: {epochs}\nrecorded:\n  format: 1\n  steps: 11\n"


def test_a_released_runs_epochs_are_counted_again_for_new_data(write, capsys):
    file = write("config.yaml", RELEASED_RUN.format(epochs=1))
    learning = Config.load(file).learning
    assert (learning.steps, learning.epochs) == (None, 1)
    assert Config.of_run(Path(file)).learning.steps == 11
    edited = write("edited.yaml", RELEASED_RUN.format(epochs=1).replace("steps: 11", "steps: 50", 1))
    assert Config.load(edited).learning.steps == 50
    assert capsys.readouterr().err == ""


def test_a_released_runs_steps_are_kept_with_a_note_if_it_has_no_epochs(write, capsys):
    file = write("config.yaml", RELEASED_RUN.format(epochs="null"))
    assert Config.load(file, epochs=3).learning.steps is None
    assert capsys.readouterr().err == ""
    assert Config.load(file).learning.steps == 11
    assert "config.yaml:3: that run's length of 11 steps is kept" in capsys.readouterr().err


def test_a_runs_checkpoint_choice_applies_only_to_its_own_base_model(write):
    released = write("released.yaml", RELEASED_RUN.format(epochs=1))
    assert Config.load(released).model.checkpoint == "auto"
    assert Config.load(released, model="other", checkpoint="last").model.checkpoint == "last"
    chosen = write("chosen.yaml", RELEASED_RUN.format(epochs=1).replace("last", "best"))
    assert Config.load(chosen).model.checkpoint == "best"
    assert Config.load(chosen, model="other").model.checkpoint == "auto"
    assert Config.load(write("own.yaml", "checkpoint: best\n"), model="other").model.checkpoint == "best"
