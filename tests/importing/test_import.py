"""The sample configs are model-written, in the shapes that each trainer reads."""

import json
import math
import re
import subprocess
import sys

import pytest
import runs
import yaml

import shoestring
from shoestring import UserError

DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 1, "betas": [0.8, 0.99], "eps": 1e-7, "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 1e-4, "warmup_max_lr": 1e-3, "warmup_num_steps": 3, "total_num_steps": 6},
    },
    "fp16": {"enabled": True, "loss_scale": 128, "hysteresis": 2},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "."}, "sub_group_size": 1e9},
    "wandb": {"enabled": False, "project": "secret"},
    "elasticity": {"enabled": False, "max_gpus": 8},
    "steps_per_print": 10,
}
COCKTAIL = {
    "model_name": "empty/h3",
    "model_type": "h3",
    "load_pretrained_model": "false",
    "num_layers": 2,
    "embedding_dim": 16,
    "num_heads": 2,
    "seq_length": 64,
    "world_size": 4,
    "pipeline_group_size": 2,
    "data_group_size": 2,
    "dp_mode": "cocktail_sgd",
    "train_warmup_steps": 2,
    "optimizer": "adam",
    "lr": 1e-3,
    "warmup_steps": 1,
    "batch_size": 2,
    "micro_batch_size": 1,
    "gradient_accumulate_step": 2,
    "total_steps": 6,
    "checkpoint_steps": 4,
    "evaluation_steps": 0,
    "evaluation_num_batch": 5,
    "task_name": "ni:0.75, own.jsonl:0.25",
    "checkpoint_path": "ckpts",
    "profiling": "no-profiling",
    "dist_url": "tcp://127.0.0.1:7033",
    "forward_bits": 4,
}
CLM = """
output_dir: tuned
bittensor: {network: finney}
dataset: {name: bittensor, block_size: null, concatenate_raw: false, num_batches: 4}
model: {name: gpt2}
training:
  val_split_percent: 20
  train_batch_size: 2
  gradient_accumulation_steps: 2
  learning_rate: 3e-4
  lr_scheduler: constant
  lr_warmup_steps: 5
  eval_every: 50
  checkpoint: {every_n_steps: null}
tracking: {enabled: true, report_to: all}
"""


@pytest.fixture
def write(tmp_path):
    def write(content, **options):
        path = tmp_path / "theirs.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent="\t"), **options)
        return path

    return write


def dotted(tree, prefix=""):
    for key, value in tree.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def test_deepspeed(write):
    result = shoestring.import_config(write(DEEPSPEED, encoding="utf-8-sig"), seq_len=64, workers=2)
    assert result.settings == {
        **{"seq_len": 64, "batch_tokens": 2 * 3 * 2 * 64, "micro_batch": 2, "workers": 2, "shard": True},
        **{"optimizer": "adamw", "lr": 1e-3, "beta1": 0.8, "beta2": 0.99, "eps": 1e-7, "clip": 0.5, "clip_by": "model"},
        **{"schedule": "linear", "warmup": 3, "warmup_shape": "log", "schedule_steps": 6, "final_lr_share": 0.1},
        **{"precision": "exact", "compute": "fp16", "loss_scale": 128, "offload": "disk", "disk_folder": "."},
    }
    assert "disk" in result.verdicts["zero_optimization.offload_param.device"]


def test_what_deepspeed_leaves_unsaid_is_written_out(write):
    sgd = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "nesterov": True}}
    assert shoestring.import_config(write({"train_batch_size": 8, "optimizer": sgd})).settings == {
        **{"seq_len": 1024, "batch_tokens": 8192, "optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True},
        **{"schedule": "constant", "warmup": 0, "clip": 0, "precision": "exact", "compute": "fp32"},
    }
    automatic = {"train_batch_size": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    assert shoestring.import_config(write(automatic)).settings == {"precision": "exact"}


def test_cocktail(write):
    assert shoestring.import_config(write(COCKTAIL)).settings == {
        **{"model": "h3:width=16,layers=2,heads=2,attention=1", "from_scratch": True, "out": "ckpts"},
        **{"data": ["natural-instructions", "own.jsonl"], "weights": [0.75, 0.25], "holdout": 0, "score": "all"},
        **{"seq_len": 64, "batch_tokens": 2 * 2 * 2 * 64, "micro_batch": 1, "workers": 4, "pipeline_stages": 2},
        **{"sync": "cocktail", "sync_warmup": 1, "steps": 3, "schedule_steps": 6, "save_every": 2, "eval_rows": 10},
        **{"optimizer": "adamw", "lr": 1e-3, "eps": 1e-6, "weight_decay": 0.01, "schedule": "linear", "warmup": 1},
        **{"clip": 1, "clip_by": "model", "precision": "exact"},
    }


def test_clm_model_tuning(write):
    settings = shoestring.import_config(write(CLM)).settings
    assert settings.pop("data")[0].startswith("ipfs://QmSdDg") and settings.pop("ipfs_limit") < 2**27
    assert settings == {
        **{"model": "gpt2", "out": "tuned", "seq_len": 256, "batch_tokens": 4 * 256, "pack": False, "eval_every": 25},
        **{"holdout": 0.1, "test_holdout": 0.1, "lr": 3e-4, "schedule": "constant", "warmup": 0, "clip": 0},
        **{"precision": "exact", "tensorboard": True},
    }


@pytest.mark.parametrize("content", [DEEPSPEED, COCKTAIL, CLM], ids=["deepspeed", "cocktail", "clm"])
def test_every_key_is_reported_without_torch_and_the_result_trains(content, write, llama, chats, tmp_path):
    theirs = write(content)
    program = "import sys, shoestring.cli; sys.modules['torch'] = None; shoestring.cli.main()"
    command = [sys.executable, "-c", program, "import", theirs, "--seq-len", "64"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    for key in dotted(yaml.safe_load(CLM) if content is CLM else content):
        assert re.search(rf"^{re.escape(key)} +(-> \w|ignored: \w|left to)", done.stderr, re.M), key
    (ours := tmp_path / "ours.yaml").write_text(done.stdout)
    alone = {"workers": 1, "pipeline_stages": 1, "sync": "exact", "sync_warmup": 0, "weights": (), "tensorboard": False}
    model = {"tokenizer": llama} if content is COCKTAIL else {"model": llama}
    result = shoestring.train(data=chats, config=ours, out=tmp_path / "run", steps=3, **model, **alone)
    assert result.finished and all(map(math.isfinite, runs.column(result.run, "grad_norm")))
    with pytest.raises(UserError, match=r"shoestring import .*theirs\.json"):
        shoestring.train(llama, chats, config=theirs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DEEPSPEED | {"optimizer": {"type": "Lamb"}}, r":\d+: optimizer.type is refused.*adamw"),
        (
            DEEPSPEED | {"gradient_cliping": 1, "amp": {"enabled": True}},
            r"gradient_cliping is refused.*\n.*amp.enabled",
        ),
        (DEEPSPEED | {"gradient_clipping": -1}, r":4: gradient_clipping .*greater than or equal to 0"),
        (DEEPSPEED | {"train_batch_size": "many"}, "train_batch_size cannot be 'many'"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "decoupled"),
        (DEEPSPEED | {"bf16": {"enabled": True}}, "Choose one"),
        (COCKTAIL | {"world_size": 3}, "world_size is refused"),
        (CLM.replace("gpt2", "model.ckpt.index"), "TensorFlow checkpoints are not supported"),
        (CLM + "tpu_num_cores: 8", "TPUs are not supported"),
        ("distributed_type: TPU", "TPUs are not supported"),
        (CLM.replace("tuned", "${now}"), "interpolations"),
        (CLM + "output_dir: other", "set twice"),
        ("model: gpt2\nlr: 1e-3", "needs no import"),
        ("[1, 2]", "not a DeepSpeed"),
        ("a: &a {b: *a, c: *a}", "limit of 1,000 keys"),
    ],
)
def test_refusals_name_the_key(content, message, write):
    with pytest.raises(UserError, match=message):
        shoestring.import_config(write(content))


def test_imported_settings_are_not_imported_again(tmp_path):
    (tmp_path / "settings.yaml").write_text("optimizer: adamw\nprecision: exact\noffload: host\n")
    with pytest.raises(shoestring.UserError, match="needs no import"):
        shoestring.import_config(tmp_path / "settings.yaml")
