import json
import re
import sys
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shoestring
from shoestring import ShoestringError, UserError
from shoestring.config.settings import ReportConfig
from shoestring.report import reporter
from shoestring.report import reporter as trackers
from shoestring.report.reporter import Reporter
from shoestring.run_dir import RunFolder

MARKUP = "é<script>a</script>&lt;\x1b"


class Page(HTMLParser):
    """Each element's tag and attributes, with the text that follows its opening."""

    def __init__(self, run):
        super().__init__()
        self.elements = []
        self.feed((run / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def all(self, tag):
        return [element for element in self.elements if element["tag"] == tag]


@pytest.fixture
def train(llama, tmp_path):
    data, held = tmp_path / "<img src=x>.txt", tmp_path / "held.txt"
    data.write_text(f"{MARKUP} tea " * 4, "utf-8")
    held.write_text(f"{MARKUP} milk", "utf-8")
    usual = {"out": tmp_path / "<i>run", "eval_data": held, "steps": 2, "precision": "exact", "compute": "fp32"}
    return lambda model=llama, **settings: shoestring.train(model, data, **usual | settings).run


def losses(run):
    return {line["step"]: line["loss"] for line in RunFolder(run).metrics() if "loss" in line}


def test_the_headline_is_the_score_of_the_weights_that_the_result_holds(tmp_path):
    with Reporter(ReportConfig(), RunFolder(tmp_path), {"data": []}, [], []) as report:
        for step, perplexity in ((0, 30.0), (5, 8.0), (10, 20.0)):
            report.log({"step": step, "perplexity": perplexity})
        report.log({"step": 10, "model_step": 5})
        report.write()
    labels, figures = ([element["text"].strip() for element in Page(tmp_path).all(tag)] for tag in ("dt", "dd"))
    assert labels[:2] == ["held-out perplexity; model/ holds step 5", "last, at step 10"]
    assert figures[:2] == ["30.00 → 8.00", "20.00"]


def test_the_page_shows_the_models_guesses_and_users_text_stays_text(train):
    run = train(steps=20, lr=1e-2)
    page = Page(run)
    assert not {"script", "img", "i", "link"} & {element["tag"] for element in page.elements}
    assert page.all("h1")[0]["text"].strip() == "<i>run" and "<img src=x>.txt" in page.all("pre")[0]["text"]
    assert "Device" in page.all("pre")[1]["text"] and len(page.all("figure")) == 6

    spans = [span for span in page.all("span") if span["class"] in ("right", "wrong", "context")][2:]
    reference, guesses = spans[: len(spans) // 2], spans[len(spans) // 2 :]
    assert "".join(span["text"] for span in reference).strip() == f"{MARKUP[:-1]}\\x1b milk<eos>"
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    ids = tokenizer(f"{MARKUP} milk<eos>", return_tensors="pt")["input_ids"]
    likeliest = AutoModelForCausalLM.from_pretrained(run / "model")(ids).logits[0, :-1].argmax(-1)
    verdicts = ["right" if right else "wrong" for right in likeliest == ids[0, 1:]]
    assert [span["class"] for span in guesses] == verdicts and set(verdicts) == {"right", "wrong"}
    assert guesses[-4]["text"] == tokenizer.decode(likeliest[-4]) != reference[-4]["text"]


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    folder = RunFolder(tmp_path)
    with Reporter(ReportConfig(), folder, {}, [], []) as report:
        for step in range(1, 100_001):
            report.log({"step": step, "loss": {777: 10.0, 778: float("nan"), 779: None}.get(step, 2.0), "lr": 0.0})
        report.write()
    assert folder.report_file.stat().st_size < 30_000
    heights = [float(point.split(",")[1]) for point in Page(tmp_path).all("polygon")[0]["points"].split()]
    assert (min(heights), max(heights)) == (0, 100)


def test_a_run_that_went_past_its_best_says_where_that_was(tmp_path):
    with Reporter(ReportConfig(), RunFolder(tmp_path), {}, [], []) as report:
        for step, perplexity in ((0, 30.0), (10, 12.0), (20, 15.0)):
            report.log({"step": step, "perplexity": perplexity})
        report.write()
    terms, figures = ([element["text"].strip() for element in Page(tmp_path).all(tag)] for tag in ("dt", "dd"))
    assert (terms[1], figures[:2]) == ("lowest, at step 10", ["30.00 → 15.00", "12.00"])


def test_a_failed_run_has_a_report(train, llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama)
    model.lm_head.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "broken")
    with pytest.raises(ShoestringError, match="not finite"):
        train(tmp_path / "broken", tokenizer=llama)
    assert "steps with skipped updates" in [term["text"] for term in Page(tmp_path / "<i>run").all("dt")]


def test_tensorboard_reads_each_step_once_across_a_resume(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(tensorboard=True, steps=4, save_every=2, lr=1e-2)
    (RunFolder(run).checkpoint_path(4) / "checkpoint.json").unlink()
    shoestring.resume(run, steps=6)  # from step 2
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (step, pytest.approx(loss)) for step, loss in losses(run).items()
    ]
    assert {"eval_loss", "perplexity", "lr", "grad_norm", "flops"} <= set(events.Tags()["scalars"])
    texts = {tag: events.Tensors(tag)[-1].tensor_proto.string_val[0].decode() for tag in events.Tags()["tensors"]}
    assert "    steps: 6\n" in texts["settings/text_summary"]
    assert texts["samples/text_summary"].startswith("    ") and " → " in texts["samples/text_summary"]


def test_wandb_logs_offline_to_one_run_across_a_resume(train, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")

    try:
        run = train(wandb="tea")
        shoestring.resume(run, steps=3)
    finally:
        wandb.teardown()
    logs = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    logged = b"".join(log.read_bytes() for log in logs)
    assert len({log.name for log in logs}) == 1
    assert all(repr(loss).encode() in logged for loss in losses(run).values()) and b"batch_tokens" in logged
    assert list(run.glob("wandb/offline-run-*/files/media/table/samples*"))


def test_a_missing_extra_is_named_before_anything_loads(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train("no such folder", wandb="tea")


def test_failing_reports_do_not_stop_training(train, monkeypatch, capsys):
    def fail(*_):
        raise OSError("broken")

    monkeypatch.setattr(trackers.TensorBoard, "log", fail)
    monkeypatch.setattr(reporter, "render", fail)
    assert (train(tensorboard=True) / "model").is_dir()
    assert capsys.readouterr().err.count("failed, and the run goes on: broken") == 2


def test_the_profile_marks_the_parts_of_a_step_and_leaves_out_evaluation(train, capsys):
    run = train(profile=True, steps=4, offload="host", eval_every=1, save_every=1)
    names = [event.get("name", "") for event in json.loads((run / "trace.json").read_bytes())["traceEvents"]]
    marks = {"compute: forward", "compute: loss", "compute: backward", "update", "transfer"}
    assert marks <= set(names) and names.count("end of step") == 2
    assert not [name for name in names if name.startswith("aten::")]  # they would fill the memory of a real run
    printed = capsys.readouterr().err
    shares = dict(re.findall(r"^([a-z: ]+?) +[\d,.]+ +(\d+)%(?: +[\d,.]+)?$", printed, re.MULTILINE))
    assert marks <= shares.keys() and sum(map(int, shares.values())) == pytest.approx(100, abs=3)
    assert re.search(r"^backward +[\d.]+ +[\d,.]+$", printed, re.MULTILINE)


def test_a_run_too_short_to_profile_says_so_and_stops_tracing(train, capsys):
    train(profile=True, steps=1)
    assert "at least two steps" in capsys.readouterr().err and not torch.autograd._profiler_enabled()
