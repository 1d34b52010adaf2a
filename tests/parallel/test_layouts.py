"""However the ranks divide the model and the rows, they learn what one process does."""

import json
import shutil

import oracle
import pytest
from ranks import DEVICE, on_workers, refusal_with, resume_on, resume_with_no_shared_disk, train_on
from runs import SEQ_LEN, adamw, assert_matches, assert_same, column, examples_by_step, train, weights, write_chats
from safetensors.torch import load_file
from tiny import save_tiny_model

import shoestring

FIVE_ROWS = {"batch_tokens": 5 * SEQ_LEN}


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, {}),
        (4, {"offload": "host", "recompute": "on", "micro_batch": 1}),
        (2, {"offload": "disk", "clip_by": "model"}),
        (2, {"shard": False, "micro_batch": 1}),
        (2, {"pipeline_stages": 2}),
        (4, {"pipeline_stages": 4, "offload": "host", "recompute": "on", "micro_batch": 1}),
        (4, {"pipeline_stages": 2, "micro_batch": 2, "clip_by": "model"}),
        (4, {"pipeline_stages": 2, "offload": "host"}),
    ],
)
def test_every_layout_matches_the_oracle(tied, eleven, tmp_path, count, layout):
    held = write_chats(tmp_path / "one.jsonl", 1, seed=3)
    results = on_workers(count, train_on, tied, eleven, tmp_path / "run", eval_data=held, **FIVE_ROWS, **layout)
    run, steps = tmp_path / "run", examples_by_step(tied, eleven, 5)
    assert_matches(run, oracle.train(tied, steps, adamw, clip_by=layout.get("clip_by", "block")))
    assert column(run, "scored_tokens") == list(map(oracle.scored_tokens, steps))
    assert all(column(run, "sent_bytes"))
    export = shutil.move(run / "model", tmp_path / "export")
    shutil.rmtree(run)
    tuned, base = oracle.load(export), load_file(tied / "model.safetensors")
    assert {name: t.shape for name, t in load_file(f"{export}/model.safetensors").items()} == {
        name: t.shape for name, t in base.items()
    }
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    expected = oracle.mean_loss(tuned, examples_by_step(tied, held)[0]).item()
    assert [result.after.loss for result in results] == pytest.approx([expected] * count, rel=1e-5)


def test_ranks_weigh_by_their_tokens(llama, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text('{"text": "a"}\n{"text": "abcdefghi"}\n')
    on_workers(2, train_on, llama, data, tmp_path / "run")
    assert_matches(tmp_path / "run", oracle.train(llama, examples_by_step(llama, data), adamw))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("mixtral", {}), ("gemma3n_text", {}), ("gemma2", {"pipeline_stages": 2}), ("opt", {"pipeline_stages": 2})],
)
def test_other_families_match_the_oracle(chats, tmp_path, family, layout):
    model = save_tiny_model(tmp_path / "model", family)
    on_workers(2, train_on, model, chats, tmp_path / "run", micro_batch=2, **layout)
    assert_matches(tmp_path / "run", oracle.train(model, examples_by_step(model, chats), adamw, micro_batch=2))


@pytest.mark.parametrize("layout", [{}, {"pipeline_stages": 2}])
def test_frozen_weights_work_on_several_ranks(tied, eleven, tmp_path, layout):
    settings = {
        "freeze": "blocks",
        "train_blocks": 1,
        "freeze_every": 1,
        "freeze_names": "*.w?e.*",
        "epochs": 2,
        **FIVE_ROWS,
    }
    on_workers(2, train_on, tied, eleven, tmp_path / "run", **settings, **layout)
    alone = train(tied, eleven, tmp_path / "alone", **settings)
    assert_matches(tmp_path / "run", (column(alone, "loss"), column(alone, "grad_norm"), oracle.load(alone / "model")))


@pytest.mark.parametrize("precision", ["exact", "compact"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(tied, eleven, tmp_path, precision):
    settings = {"precision": precision, "keep": 1, "micro_batch": 1, **FIVE_ROWS}
    on_workers(2, train_on, tied, eleven, tmp_path / "whole", steps=8, **settings)
    on_workers(2, train_on, tied, eleven, tmp_path / "half", steps=4, **settings)
    for name, (count, layout) in {
        "two": (2, {}),
        "one": (1, {}),
        "three": (3, {}),
        "piped": (2, {"pipeline_stages": 2}),
    }.items():
        run = shutil.copytree(tmp_path / "half", tmp_path / name)
        shoestring.resume(run, steps=8) if count == 1 else on_workers(count, resume_on, run, steps=8, **layout)
        if name == "two":
            assert_same(run, tmp_path / "whole")
        assert column(run, "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-5)
        assert column(run, "grad_norm") == pytest.approx(column(tmp_path / "whole", "grad_norm"), rel=1e-4)
        # In compact a last-bit difference in a sum now and then tips a rounding the other way.
        apart = [
            (tensor.float() - weights(tmp_path / "whole")[key].float()).abs() > 2e-6
            for key, tensor in weights(run).items()
        ]
        assert sum(each.sum() for each in apart) <= (precision == "compact") * sum(each.numel() for each in apart) / 100


def test_one_process_resumes_on_two(tied, eleven, tmp_path):
    run = train(tied, eleven, tmp_path / "run", steps=2, keep=1, device=DEVICE, **FIVE_ROWS)
    on_workers(2, resume_on, run, steps=3)
    assert_matches(run, oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))


def test_only_the_first_rank_needs_the_run_folder(tied, eleven, tmp_path):
    run = train(tied, eleven, tmp_path / "run", steps=2, keep=1, device=DEVICE, **FIVE_ROWS)
    on_workers(2, resume_with_no_shared_disk, run, tmp_path / "elsewhere")
    assert_matches(run, oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))
    assert not (tmp_path / "elsewhere").exists()


def test_another_runs_checkpoint_on_the_second_machine_is_not_used(tied, eleven, tmp_path):
    run, other = (
        train(tied, eleven, tmp_path / str(lr), steps=2, keep=1, lr=lr, device=DEVICE, **FIVE_ROWS)
        for lr in (1e-3, 0.1)
    )
    on_workers(2, resume_with_no_shared_disk, run, other)
    assert_matches(run, oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))


def test_replicas_that_would_always_be_idle_are_refused(tied, eleven):
    with pytest.raises(shoestring.UserError, match="--batch-tokens 128 or more"):
        shoestring.plan(tied, eleven, workers=2, sync="local", seq_len=64, batch_tokens=64)


def test_ranks_that_differ_are_refused_at_the_start(tied, eleven, tmp_path):
    other_model = save_tiny_model(
        tmp_path / "model", "gpt2", lambda model: model.transformer.ln_f.bias.add_(1), n_layer=4
    )
    usual = {"model": tied, "data": eleven, "out": tmp_path / "run"}
    for odd, message in [
        ({"lr": 0.5}, "differs from worker 0 in --lr"),
        ({"data": write_chats(tmp_path / "other.jsonl", 11, seed=1)}, "in the data"),
        ({"data": tmp_path / "missing.jsonl"}, "missing.jsonl"),
        ({"model": other_model}, "different weights"),
    ]:
        assert all(message in said for said in on_workers(2, refusal_with, usual, odd))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"workers": 3, "pipeline_stages": 2}, "cannot form pipelines"),
        ("llama", {"pipeline_stages": 3}, "only 2 blocks"),
        ("mixtral", {"pipeline_stages": 2}, "router loss"),
        ("gemma3n_text", {"pipeline_stages": 2}, "cannot be split"),
        ("llama", {"workers": 2, "sync": "cocktail", "sync_bits": 16}, "1 to 8, or 32"),
    ],
)
def test_impossible_layouts_are_refused_with_the_reason(tmp_path, family, settings, message):
    with pytest.raises(shoestring.UserError, match=message):
        shoestring.plan(save_tiny_model(tmp_path, family), device="cpu", **settings)


def test_the_plan_knows_the_layouts(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_key_value_heads": 8, **sizes}))

    def planned(**settings):
        return shoestring.plan(tmp_path, gpu_memory="80GiB", host_memory="512GiB", offload="none", **settings)

    alone, sharded, piped = planned(workers=1), planned(workers=4), planned(workers=4, pipeline_stages=4)
    for part in ("weights", "optimizer state"):
        assert sharded.memory.gpu[part] == pytest.approx(alone.memory.gpu[part] / 4, rel=1e-3)
        assert piped.memory.gpu[part] < alone.memory.gpu[part] / 3
    assert piped.plan.stage_starts == (0, 9, 18, 27)  # the head costs as much as two blocks
    assert planned(workers=2, sync="trickle").memory.host["replica sync"] > 2 * 4 * alone.profile.parameters
