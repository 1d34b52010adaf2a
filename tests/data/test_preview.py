import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import tiny_tokenizer

import shoestring
from shoestring.cli import main


@pytest.fixture
def run(capsys, llama):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["preview", str(llama), *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_json_lists_every_example_held_out_or_not(run, write):
    status, out, err = run(write("faq.csv", "q,a\n" + "?,yes\n" * 40), "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    ids = tiny_tokenizer().encode("<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n")
    scored = [False] * (len(ids) - 5) + [True] * 4 + [False]
    assert status == 0
    assert err.startswith("faq.csv  40 conversations")
    assert lines == [{"source": f"faq.csv:{line}", "ids": ids, "scored": scored} for line in range(2, 42)]


def test_samples_are_marked(run, write, llama):
    _, out, _ = run(write("faq.csv", "q,a\n" + "".join(f"Cost of {item}?,2 €.\n" for item in range(40))))
    assert "assistant\\n[2 €.<|im_end|>]" in out
    assert ", held out\n" in out
    assert out.startswith("\n".join(shoestring.preview(llama, Path("faq.csv")).summary()))


def test_nothing_in_the_data_restyles_the_terminal(run, write):
    loud = "\x1b[31m\x9b2J\x07\u202e[bold]"
    good = write(f"good{loud}.jsonl", [{"text": loud, loud: 1}])
    for arguments, status in (([good], 0), ([good, "--json"], 0), ([write("bad.jsonl", [{loud: 1}])], 2)):
        code, *printed = run(*arguments)
        assert code == status
        assert "[bold]" in "".join(printed)
        assert not set("".join(printed)) & set("\x1b\x9b\x07\u202e")


def test_the_data_package_is_light():
    heavy = "{'torch', 'transformers', 'pyarrow', 'datasets', 'ftfy', 'fsspec', 'shoestring.models'}"
    code = f"import sys, shoestring.data.corpus, shoestring.contrib.ipfs; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
