"""Every family learns what plain transformers and torch.optim would, wherever its tensors are kept."""

import oracle
import pytest
from runs import SEQ_LEN, adamw, assert_matches, examples_by_step, train, weights
from safetensors.torch import load_file
from tiny import FAMILIES, save_tiny_model

import shoestring
from shoestring.engine.schedule import LayerSchedule


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("micro_batch", [1, 3, 4])
def test_every_placement_matches_the_oracle(model, chats, tmp_path, micro_batch):
    expected = oracle.train(model, examples_by_step(model, chats), adamw, micro_batch=micro_batch)
    for offload, recompute in (("none", "off"), ("host", "on"), ("disk", "auto")):
        run = train(model, chats, tmp_path / offload, micro_batch=micro_batch, offload=offload, recompute=recompute)
        assert_matches(run, expected)


def test_packed_rows_learn_what_separate_examples_do(model, chats, tmp_path):
    everything = {"pack": True, "seq_len": 4 * SEQ_LEN, "batch_tokens": 12 * 4 * SEQ_LEN, "micro_batch": 12}
    run = train(model, chats, tmp_path / "run", **everything, epochs=2, clip_by="model")
    assert_matches(run, oracle.train(model, examples_by_step(model, chats, 12) * 2, adamw, clip_by="model"))
    published = load_file(model / "model.safetensors")
    assert {name: t.shape for name, t in weights(run).items()} == {name: t.shape for name, t in published.items()}


def test_only_the_model_whose_blocks_share_state_runs_whole(model):
    assert shoestring.plan(model).plan.layerwise == ("gemma3n" not in model.name)


def test_eval_takes_several_short_examples_in_the_room_of_one_row(model, chats, monkeypatch):
    (examples,) = examples_by_step(model, chats, 12)
    shapes = []
    real_forward = LayerSchedule.forward

    def recording_forward(schedule, group):
        shapes.extend(micro.input_ids.shape for micro in group.inputs)
        real_forward(schedule, group)

    monkeypatch.setattr(LayerSchedule, "forward", recording_forward)
    score = shoestring.eval(model, chats, seq_len=4 * SEQ_LEN, micro_batch=1)
    assert len(shapes) <= 4 and all(shape.numel() <= 4 * SEQ_LEN for shape in shapes)
    assert score.tokens == oracle.scored_tokens(examples)
    assert score.loss == pytest.approx(oracle.mean_loss(oracle.load(model), examples).item(), rel=1e-5)
