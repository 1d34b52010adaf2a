"""clm_model_tuning's Hydra YAML."""

import math
from pathlib import Path

from shoestring.contrib.importers.keys import FP32_MASTERS, NO_TENSORFLOW, Ignored, Keys, Table

NAME = "clm_model_tuning"
_CORPUS = "ipfs://QmSdDg6V9dgpdAFtActs75Qfc36qJtm9y8a7yrQ1rHm7ZX"
_CHAIN_TOKENS, _CHAIN_ROWS = 256, 32  # what the Bittensor chain gave for sizes left null
_BYTES_PER_WORD, _INDEX_BYTES = 8, 2**26
_BATCH = ("training.train_batch_size", "training.gradient_accumulation_steps")

TABLE: Table = {
    "output_dir": "out",
    "bittensor.*": Ignored("the Bittensor chain is not asked"),
    "dataset.name": "data",
    "dataset.config_name": Ignored("it is for Hub datasets"),
    "dataset.num_batches": Ignored("it is for the Bittensor corpus"),
    "dataset.block_size": "seq_len",
    "dataset.concatenate_raw": "pack",
    "dataset.overwrite_cache": Ignored("the cache follows the files' content"),
    "dataset.keep_linebreaks": Ignored("a text file is one document, with its line breaks"),
    "model.name": "model",
    "model.config_name": "architecture",
    "tokenizer.name": "tokenizer",
    "tokenizer.use_fast tokenizer.preprocessing_num_workers": Ignored("the fast tokenizer runs on every core"),
    "tokenizer.pad_token": Ignored("padding is never read or scored, and needs no token"),
    "training.seed": "seed",
    "training.learning_rate": "lr",
    "training.weight_decay": "weight_decay",
    "training.num_epochs": "epochs",
    "training.max_train_steps": "steps",
    "training.lr_warmup_steps": "warmup",
    "training.lr_scheduler": {name: {"schedule": name} for name in ("linear", "cosine", "constant")}
    | {
        "constant_with_warmup": {"schedule": "constant"},
        "cosine_with_restarts": {"schedule": "cosine-restarts", "cycles": 1},
        "polynomial": {"schedule": "polynomial", "power": 1},
    },
    "training.eval_batch_size": Ignored("the planner sizes evaluation batches"),
    " ".join([*_BATCH, "training.val_split_percent", "training.eval_every", "training.checkpoint.every_n_steps"]): (
        Ignored("left to shoestring's default")
    ),
    "training.checkpoint.resume_from_checkpoint": Ignored("continue a run with shoestring resume"),
    "tracking.enabled tracking.report_to": Ignored("tracking is off"),
    "hydra.*": Ignored("it is for Hydra itself"),
}


def derive(keys: Keys) -> None:
    if ".ckpt" in keys.settings.get("model", ""):
        keys.refuse("model.name", NO_TENSORFLOW)
    if "seq_len" not in keys.settings:
        keys.set(["dataset.block_size"], "as the Bittensor chain had it", seq_len=_CHAIN_TOKENS)
    keys.assume("the source does not clip", clip=0)
    keys.assume(FP32_MASTERS, precision="exact")
    rows, accumulated, seq_len = keys.count(_BATCH[0], _CHAIN_ROWS), keys.count(_BATCH[1], 1), keys.settings["seq_len"]
    why = f"{rows * accumulated} rows" + ("" if keys.get(_BATCH[0]) else f"; the Bittensor chain had {rows} a batch")
    keys.set(_BATCH, why, batch_tokens=rows * accumulated * seq_len)
    name = str(keys.get("dataset.name", ""))
    if name == "bittensor":
        keys.set(["dataset.name"], "needs your own IPFS gateway, and the corpus may be gone", data=_CORPUS)
        if batches := keys.count("dataset.num_batches"):
            limit_bytes = _INDEX_BYTES + batches * rows * seq_len * _BYTES_PER_WORD
            keys.set(["dataset.num_batches"], "room for that much text and the indexes", ipfs_limit=limit_bytes)
    elif name and not Path(name).suffix and (config := keys.get("dataset.config_name")):
        keys.set(["dataset.name", "dataset.config_name"], "a Hub dataset needs its owner", data=f"{name}:{config}")
    if keys.get(key := "training.val_split_percent"):
        keys.set([key], holdout=keys.number(key) / 200, test_holdout=keys.number(key) / 200)
    if keys.word("training.lr_scheduler") == "constant":
        keys.set(["training.lr_warmup_steps"], "the source's constant schedule has no warm-up", warmup=0)
    if batches := keys.count(key := "training.eval_every"):
        keys.set([key], eval_every=math.ceil(batches / accumulated))
    if steps := keys.count(key := "training.checkpoint.every_n_steps"):
        keys.set([key], save_every=steps)
    if keys.word("tracking.enabled") is True:
        tracking, trackers = ["tracking.enabled", "tracking.report_to"], str(keys.get("tracking.report_to", "all"))
        wandb = "finetune_using_clm" if "wandb" in trackers else None
        why = "uploads settings and samples" if wandb else "nothing is uploaded unless you set wandb"
        keys.set(tracking, why, wandb=wandb, tensorboard="all" in trackers or "tensorboard" in trackers)
