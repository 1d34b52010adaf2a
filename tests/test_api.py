"""The public functions as a notebook uses them: data in memory, stepping, running a cell again, and typed keywords."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import pytest
import runs
from tiny import save_tiny_model

import shoestring
from shoestring import UserError

ROOT = Path(__file__).parents[1]
ROWS = [{"question": f"Tea for {number}?", "answer": f"{2 * number} coins."} for number in range(12)]
EVAL_ROWS = [{"question": "Is it hot?", "answer": "Very."}]
TEST_ROWS = [{"question": "Any milk?", "answer": "None at all."}]
QUICK = {"seq_len": 64, "batch_tokens": 128, "steps": 4, "precision": "exact", "compute": "fp32"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def from_files(llama, tmp_path_factory):
    """The result of a run on JSONL files, which the tests compare with and leave unchanged."""
    folder = tmp_path_factory.mktemp("from-files")
    eval_data = write_rows(folder / "eval.jsonl", EVAL_ROWS)
    test_data = write_rows(folder / "test.jsonl", TEST_ROWS)
    data = write_rows(folder / "rows.jsonl", ROWS)
    return shoestring.train(llama, data, out=folder / "run", eval_data=eval_data, test_data=test_data, **QUICK)


@pytest.mark.parametrize("kind", [list, pandas.DataFrame, datasets.Dataset.from_list], ids=["list", "frame", "dataset"])
def test_data_in_memory_trains_and_scores_as_its_file_does(llama, from_files, tmp_path, kind):
    splits = {"eval_data": kind(EVAL_ROWS), "test_data": kind(TEST_ROWS)}
    result = shoestring.train(llama, kind(ROWS), out=tmp_path / "run", **splits, **QUICK)
    runs.assert_same(result.run, from_files.run)
    assert (result.after.loss, result.test.loss) == pytest.approx((from_files.after.loss, from_files.test.loss))
    assert shoestring.eval(result.run, kind(TEST_ROWS)).loss == pytest.approx(from_files.test.loss, rel=1e-5)


def test_plan_preview_and_eval_know_data_in_memory(llama, tmp_path, capsys):
    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    assert shoestring.preview(llama, ROWS).tokens_digest == shoestring.preview(llama, [str(file)]).tokens_digest
    assert shoestring.plan(llama, ROWS).as_json()["seq_len"] == shoestring.plan(llama, file).as_json()["seq_len"]
    run = shoestring.train(llama, ROWS, out=tmp_path / "run", holdout=0, **QUICK).run
    shoestring.eval(run, pandas.DataFrame(ROWS[:5]))
    assert "trained on 5 of the 5 examples" in capsys.readouterr().err


def test_a_list_of_texts_is_documents_and_a_list_of_names_is_sources(llama, tmp_path):
    texts = [f"The shop opens at {hour} on some days." for hour in range(6)]
    file = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert shoestring.preview(llama, texts).tokens_digest == shoestring.preview(llama, [str(file)]).tokens_digest
    with pytest.raises(UserError, match="Cannot find"):
        shoestring.preview(llama, ["my notes.txt", "old faq.csv"])


def test_steps_yields_what_train_logs(llama, from_files, tmp_path):
    steps = list(shoestring.steps(llama, ROWS, out=tmp_path / "run", eval_data=EVAL_ROWS, eval_every=2, **QUICK))
    assert [step.step for step in steps] == [1, 2, 3, 4]
    assert [step.loss for step in steps] == runs.column(tmp_path / "run", "loss")
    assert steps[0].eval_loss is None
    assert steps[1].eval_loss == runs.column(tmp_path / "run", "eval_loss")[1]
    runs.assert_same(tmp_path / "run", from_files.run)


def test_leaving_the_loop_saves_and_the_run_goes_on_as_if_it_had_not_stopped(llama, from_files, tmp_path):
    run = tmp_path / "run"
    settings = {"out": run, "eval_data": EVAL_ROWS, "if_exists": "resume", **QUICK}
    for _ in shoestring.steps(llama, ROWS, **settings):
        break
    assert runs.saved_steps(run) == [1] and runs.weights(run)

    with pytest.raises(ZeroDivisionError):
        for step in shoestring.steps(llama, ROWS, **settings):
            print(1 / (step.step - 3))
    assert runs.saved_steps(run)[-1] == 3

    assert shoestring.resume(run, pandas.DataFrame(ROWS)).finished
    runs.assert_same(run, from_files.run)


def test_running_a_cell_again_returns_the_result_or_refuses_and_changes_nothing(llama, tmp_path):
    run = tmp_path / "run"
    settings = {"out": run, "eval_data": EVAL_ROWS, "test_data": TEST_ROWS, "lr": 1e-3, "if_exists": "resume"}
    first = shoestring.train(llama, ROWS, **settings)
    files = files_of(run)
    assert shoestring.train(llama, ROWS, **settings) == first
    assert list(shoestring.steps(llama, ROWS, **settings)) == []

    refused = {
        "--if-exists": (ROWS, {"if_exists": "refuse"}),
        "has changed": (ROWS[1:], {}),
        "--lr was 0.001 and is now 0.002": (ROWS, {"lr": 2e-3}),
        "--lr 0.001, which is now left out": (ROWS, {"lr": None}),
        "began with": (ROWS, {"test_data": None}),
    }
    for message, (rows, changes) in refused.items():
        with pytest.raises(UserError, match=message):
            shoestring.train(llama, rows, **settings | changes)
    assert files_of(run) == files


def test_a_repeated_command_continues_without_the_time_limit_that_it_no_longer_has(llama, from_files, tmp_path):
    settings = {"out": tmp_path / "run", "eval_data": EVAL_ROWS, "if_exists": "resume", **QUICK}
    assert not shoestring.train(llama, ROWS, time_limit=1e-3, **settings).finished
    assert shoestring.train(llama, ROWS, **settings).finished
    runs.assert_same(tmp_path / "run", from_files.run)


def test_a_new_run_takes_the_first_free_number(llama, chats, tmp_path, capsys):
    run = tmp_path / "run.v1"
    assert shoestring.train(llama, chats, out=run, steps=1, if_exists="new").run == run
    files = files_of(run)
    (tmp_path / "run.v1-2").mkdir()
    status, printed, _ = runs.command(capsys, "train", llama, chats, "--out", run, "--steps", 1, "--if-exists", "new")
    assert status == 0 and f"Model in {tmp_path / 'run.v1-3' / 'model'}" in printed
    assert files_of(run) == files


def test_results_have_short_reprs(llama, from_files):
    assert f"{from_files.after.perplexity:.2f}" in repr(from_files) and len(repr(from_files)) < 300
    assert repr(from_files.after).startswith("Evaluation(loss=")
    assert "It fits" in repr(shoestring.plan(llama))
    corpus = shoestring.preview(llama, ROWS)
    assert repr(corpus) == "\n".join(corpus.summary())


def test_the_typed_keywords_are_up_to_date():
    generator = runpy.run_path(ROOT / "docs/generate_settings.py")
    assert generator["KEYWORDS"].read_text() == generator["keywords"](), "Run: python docs/generate_settings.py"


def test_mypy_rejects_only_the_wrong_keywords(tmp_path):
    program = """\
from pathlib import Path
import shoestring
shoestring.train("m", [{"text": "a"}], out=Path("r"), lr=1e-4, gpu_memory="8GiB", weights=[3, 1], time_limit="2h")
shoestring.generate("m", "a").upper()
shoestring.generate("m", ["a"], temperature=0)[0].limit
shoestring.train("m", "d", epocs=2)
shoestring.steps("m", "d", schedule="cosin")
shoestring.eval("m", "d", lr=1e-4)
"""
    (tmp_path / "program.py").write_text(program)
    # Only the signatures are followed, since reading torch's annotations takes a minute.
    followed = "shoestring,shoestring.api,shoestring.keywords,shoestring.config"
    options = f"[mypy]\nmypy_path = {ROOT / 'src'}\nfollow_imports = skip\n[mypy-{followed}]\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(options)
    checked = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r"program.py:(\d+): error", checked.stdout) == ["6", "7", "8"], checked.stdout
    assert 'did you mean "epochs"' in checked.stdout


def test_the_examples_of_the_python_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder is preferred to a Hub id of the same name.
    save_tiny_model("HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=2048)
    names = {}
    for code in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.MULTILINE | re.DOTALL):
        exec(code, names)
    assert names["losses"] == runs.column(Path("runs/watched"), "loss")[:3]
    assert len(names["replies"]) == 2
