import json
import re

import oracle
import pytest
import runs
import torch
from tiny import save_tiny_model, tiny_tokenizer

from shoestring import cli
from shoestring.config.settings import ReportConfig
from shoestring.report.reporter import Reporter
from shoestring.report.samples import HeatMap, freezing_map
from shoestring.run_dir import RunFolder

TEXT = "Tea $is$ <b>ready</b>."


@pytest.fixture
def text(tmp_path):
    (tmp_path / "tea.txt").write_text(TEXT)
    return tmp_path / "tea.txt"


@pytest.fixture
def other_text(tmp_path):
    (tmp_path / "cake.txt").write_text("Cake is still in the oven.")
    return tmp_path / "cake.txt"


@pytest.fixture
def drawn(monkeypatch):
    maps, png = {}, HeatMap.png
    monkeypatch.setattr(HeatMap, "png", lambda self: maps.update({self.title: self}) or png(self))
    return maps


def pictures(run):
    return re.findall(r'<img alt="([^"]*)" src="data:image/png;base64,iVBOR', (run / "report.html").read_text("utf-8"))


def test_preview_shows_the_chunks(small, large, text, capsys):
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["preview", str(small), str(text), "--guide", str(large), "--chunk-tokens", "9", *flags])
    *_, shown, line = capsys.readouterr().out.splitlines()
    assert shown == "Tea $is$ │<b>ready<│/b>.<eos>" and json.loads(line)["chunk_starts"] == [0, 9, 18]


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # a fused kernel, and plain softmax
def test_heat_maps_hold_the_models_own_attention(tmp_path, text, other_text, drawn, family):
    model = save_tiny_model(tmp_path / "model", family, initializer_range=0.3)
    settings = {"eval_data": text, "attention_layers": [-1, 9], "attention_heads": [3, 9], "offload": "host"}
    run = runs.train(model, other_text, tmp_path / "run", **settings)
    ids = torch.tensor([tiny_tokenizer().encode(f"{TEXT}<eos>")])
    expected = oracle.load(run / "model")(ids, output_attentions=True).attentions[1][0, 3]
    assert pictures(run) == list(drawn) == ["Attention, layer 1, head 3"]
    torch.testing.assert_close(torch.from_numpy(drawn[pictures(run)[0]].shares), expected)


def test_both_halves_are_drawn_in_the_report_and_tensorboard(tmp_path, small, large, text, other_text, drawn):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"guide": large, "eval_data": text, "attention_layers": 0, "tensorboard": True}
    run = runs.train(small, other_text, tmp_path / "run", **settings)
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert pictures(run) == tags["images"] == list(drawn) and "l2_distance" in tags["scalars"]
    assert "error on its next chunk" in (run / "report.html").read_text("utf-8")
    guide, guided = drawn.values()
    assert guide.rows[0] == TEXT[:7] and guide.shares.shape == (4, 4) and guided.rows[7] == "◆ guide"
    assert guided.shares[:, 7].nonzero()[0].tolist() == list(range(7, 15))  # the slot itself, and one chunk


def test_the_freezing_plan_is_drawn_and_survives_a_resume(tmp_path, drawn, capsys):
    folder, draws = RunFolder(tmp_path), {1: [0, 0.5, 1, 0], 4: [0, 1, 0.25, 0]}
    for steps in ((1, 2, 3), (4, 5)):
        with Reporter(ReportConfig(), folder, {}, [], []) as report:
            draw = {"active_parameters": 30, "frozen_parameters": 70, "frozen_shares": draws[steps[0]]}
            for line in ({"step": steps[0], **draw}, *({"step": step, "loss": 1.0} for step in steps)):
                folder.log(line)
                report.log(line)
            report.write()
    assert drawn[pictures(tmp_path)[0]].shares.T.tolist() == [draws[1]] * 3 + [draws[4]] * 2
    assert "<dd>70%</dd>" in folder.report_file.read_text("utf-8") and not capsys.readouterr().err
    assert freezing_map({step: [0.5] * 82 for step in range(1, 10_000)}, 10_000).shares.shape == (82, 400)
