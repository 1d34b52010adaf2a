import json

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
