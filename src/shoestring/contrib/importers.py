"""The work of `import`: configs of DeepSpeed, CocktailSGD and clm_model_tuning, turned into our settings.

Each trainer has a table, which says what becomes of each key on its own, and a function for the settings that follow
from several keys or from that trainer's defaults. foreign_config.py applies them and keeps a verdict on every key.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoestring.config import SECTION_OF, Config
from shoestring.contrib.foreign_config import ForeignConfig, Ignored, Imported, Refused, Table, count_known_keys
from shoestring.errors import UserError

_FP32_MASTERS = "the source keeps fp32 weights and moments; without this line a recent GPU needs a third of the memory"
_OWN_SCALER = Ignored("shoestring's dynamic loss scale has its own constants")

_DEEPSPEED_SEQ_LEN = 1024
_DEEPSPEED_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OFFLOAD: dict[Any, Any] = {"cpu": {"offload": "host"}, "nvme": {"offload": "host"}, "none": {}}
_RECOMPUTE: dict[Any, Any] = {True: {"recompute": "on"}, False: {}}
_DEEPSPEED_KEYS: Table = {
    " ".join(_DEEPSPEED_BATCH): Ignored("it gives no batch size by itself. Set batch_tokens"),
    "optimizer.type": {name: {"optimizer": "adamw"} for name in ("adam", "adamw", "fusedadam")}
    | {"sgd": {"optimizer": "sgd"}},
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "eps",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.momentum": "momentum",
    "optimizer.params.nesterov": "nesterov",
    "optimizer.params.bias_correction": {True: {}},
    "optimizer.params.amsgrad optimizer.params.dampening": Refused("the update rule has no such variant"),
    "optimizer.params.betas optimizer.params.adam_w_mode": Ignored("shoestring's Adam is AdamW"),
    "optimizer.params.torch_adam optimizer.legacy_fusion zero_allow_untested_optimizer zero_force_ds_cpu_optimizer": (
        Ignored("it picks an implementation")
    ),
    "scheduler.type": {
        "warmuplr": {"schedule": "constant"},
        "warmupdecaylr": {"schedule": "linear"},
        "warmupcosinelr": {"schedule": "cosine"},
    },
    "scheduler.params.warmup_num_steps": "warmup",
    "scheduler.params.warmup_type": "warmup_shape",
    "scheduler.params.total_num_steps": "schedule_steps",
    "scheduler.params.cos_min_ratio": "final_lr_share",
    "scheduler.params.warmup_m??_lr scheduler.params.warmup_min_ratio": Ignored("the warm-up starts from 0"),
    "scheduler.params.last_batch_iteration": {"-1": {}},
    "gradient_clipping": "clip",
    "seed": "seed",
    "fp16.enabled": {True: {"compute": "fp16"}, False: {}},
    "bf16.enabled bfloat16.enabled": {True: {"compute": "bf16"}, False: {}},
    "fp16.loss_scale": Ignored("0 is a dynamic scale, which is the default"),
    "fp16.*": _OWN_SCALER,
    "bf16.* data_types.* communication_data_type": Ignored("gradients are always summed in fp32"),
    "zero_optimization.stage": {"0": {"shard": False}} | {stage: {"shard": True} for stage in "123"},
    "zero_optimization.offload_*.device": _OFFLOAD,
    "zero_optimization.cpu_offload zero_optimization.cpu_offload_params": {True: {"offload": "host"}, False: {}},
    "zero_optimization.*.nvme_path": Ignored("nothing is offloaded to nvme"),
    "zero_optimization.*gather*_on_model_save checkpoint.*": Ignored("the result is always a whole model"),
    "zero_optimization.* aio.* prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather": (
        Ignored("shoestring plans its own buffers and transfers")
    ),
    "activation_checkpointing.partition_activations activation_checkpointing.cpu_checkpointing": _RECOMPUTE,
    "activation_checkpointing.*": Ignored("shoestring recomputes the blocks that memory demands"),
    "flops_profiler.enabled": "profile",
    "tensorboard.enabled": "tensorboard",
    "wandb.enabled wandb.project": Ignored("Weights & Biases is off"),
    "wandb.*": Ignored("set it in the environment, as WANDB_ENTITY or WANDB_RUN_GROUP"),
    "flops_profiler.* tensorboard.*": Ignored("the output goes to the run folder"),
    "csv_monitor.* steps_per_print wall_clock_breakdown memory_breakdown dump_state comms_logger.*": (
        Ignored("every step is logged to metrics.jsonl")
    ),
    "amp.enabled torch_autocast.enabled": Refused("turn on fp16 or bf16 instead"),
    "sparse_attention.* compression_training.* curriculum_learning.* data_efficiency.* progressive_layer_drop.*": (
        Refused("it changes what is learned, and shoestring has nothing like it")
    ),
}

_COCKTAIL_BATCH = ("batch_size", "gradient_accumulate_step")
_H3_SIZES = {"embedding_dim": 768, "num_layers": 4, "num_heads": 12}
_COCKTAIL_TASKS = {
    "pile": "EleutherAI/pile",
    "rp_sample": "togethercomputer/RedPajama-Data-1T-Sample",
    "p3": "Muennighoff/P3",
    "cot": "data/mmlu-cot.json",
    "ni": "natural-instructions",
    "natural_instructions": "natural-instructions",
}
# CocktailSGD counts these in accumulation steps.
_COCKTAIL_COUNTED = {
    "total_steps": "steps",
    "checkpoint_steps": "save_every",
    "evaluation_steps": "eval_every",
    "train_warmup_steps": "sync_warmup",
}
_COCKTAIL_KEYS: Table = {
    "model_name": "model",
    "tokenizer_name": "tokenizer",
    "load_pretrained_model": {True: {}, False: {"from_scratch": True}},
    "model_type max_layers " + " ".join(_H3_SIZES): Ignored("the model's own config decides"),
    "seq_length": "seq_len",
    "world_size": "workers",
    "pipeline_group_size": "pipeline_stages",
    "data_group_size": Ignored("it follows from the workers and the stages"),
    "dp_mode": {
        "allreduce": {"sync": "exact", "shard": False},
        "sharded_ps": {"sync": "exact"},
        "local": {"sync": "local"},
        "cocktail_sgd": {"sync": "cocktail"},
    },
    "optimizer": {name: {"optimizer": "adamw"} for name in ("adam", "adamw", "fusedadam")}
    | {"8bit-adam": {"optimizer": "adamw", "precision": "compact"}},
    "lr": "lr",
    "warmup_steps": "warmup",
    "scheduler": {name: {"schedule": name} for name in ("linear", "cosine")},
    "total_scheduler_steps": "schedule_steps",
    "seed": "seed",
    "micro_batch_size": "micro_batch",
    " ".join([*_COCKTAIL_COUNTED, *_COCKTAIL_BATCH, "evaluation_num_batch", "loss_scale"]): Ignored(
        "left to shoestring's default"
    ),
    "task_name data_path evaluation_data": Ignored("no task is named"),
    "fp16": {True: {"compute": "fp16"}, False: {}},
    "initial_loss_scale min_loss_scale loss_scale_window hysteresis": _OWN_SCALER,
    "use_offload": {True: {"offload": "host"}, False: {}},
    "checkpoint_path output_dir": Ignored("one run folder holds the checkpoints and the result"),
    "load_checkpoint load_checkpoint_path": Ignored("continue a run with shoestring resume"),
    "profiling": {"no-profiling": {}} | {name: {"profile": True} for name in ("tidy_profiling", "pytorch_profiling")},
    "project_name": Ignored("Weights & Biases is off"),
    "use_cuda cuda_* debug_mem dist_* dp_backend rank local_rank net_interface job_id pp_mode": (
        Ignored("shoestring finds its devices and workers itself")
    ),
    "tokenizer_type vocab_* make_vocab_size_divisible_by": Ignored("the tokenizer decides"),
    "dp_bits forward_* backward_*": Ignored("activations are sent whole; sync_bits sets the replicas' codec"),
    "train_data valid_data num_iters trace_postfix": Ignored("it has no effect on the source's training"),
}

_BITTENSOR_CORPUS = "ipfs://QmSdDg6V9dgpdAFtActs75Qfc36qJtm9y8a7yrQ1rHm7ZX"
# The Bittensor chain gave these for sizes that were left null.
_BITTENSOR_SEQ_LEN = 256
_BITTENSOR_ROWS = 32
_BYTES_PER_WORD = 8
_CORPUS_INDEX_BYTES = 2**26
_CLM_BATCH = ("training.train_batch_size", "training.gradient_accumulation_steps")
_CLM_KEYS: Table = {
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
    " ".join([*_CLM_BATCH, "training.val_split_percent", "training.eval_every", "training.checkpoint.every_n_steps"]): (
        Ignored("left to shoestring's default")
    ),
    "training.checkpoint.resume_from_checkpoint": Ignored("continue a run with shoestring resume"),
    "tracking.enabled tracking.report_to": Ignored("tracking is off"),
    "hydra.*": Ignored("it is for Hydra itself"),
}


@dataclass(frozen=True)
class _Importer:
    trainer: str
    table: Table
    derive: Callable[[ForeignConfig], None]


def convert(path: Path, given: Config) -> Imported:
    """Reads the file as the config of the trainer that knows the most of its keys.

    Of `given`, only the row length and the number of workers are used, since DeepSpeed's batch sizes depend on them.
    """
    config = ForeignConfig(path)
    importers = (
        _Importer("DeepSpeed", _DEEPSPEED_KEYS, _derive_deepspeed),
        _Importer("CocktailSGD", _COCKTAIL_KEYS, _derive_cocktail),
        _Importer("clm_model_tuning", _CLM_KEYS, _derive_clm),
    )
    keys = config.values.keys()
    importer = max(importers, key=lambda each: count_known_keys(each.table, keys))
    is_ours = "data" in keys or "model" in keys or keys <= SECTION_OF.keys()
    if is_ours or count_known_keys(importer.table, keys) == 0:
        raise UserError(
            f"{path} is not a DeepSpeed, CocktailSGD or clm_model_tuning config. "
            "A file of shoestring's own settings needs no import: give it to --config."
        )
    config.apply(importer.table)
    config.raise_refusals()
    config.set([], "as given", seq_len=given.data.seq_len, workers=given.workers.workers)
    importer.derive(config)
    return config.result(importer.trainer)


def _derive_deepspeed(config: ForeignConfig) -> None:
    _deepspeed_batch(config)
    _deepspeed_optimizer(config)
    _deepspeed_schedule(config)
    if "gradient_clipping" not in config.values:
        config.assume("the file names no clip; DeepSpeed's newest releases then use 1.0, the others none", clip=0)
    elif config.settings.get("clip"):
        config.assume("DeepSpeed clips the whole model", clip_by="model")
    _deepspeed_precision(config)
    for key in config.values:
        if key.endswith(".device") and config.word(key) == "nvme":
            config.set([key], "the weights are offloaded there too", offload="disk")
            path_key = key.removesuffix("device") + "nvme_path"
            if config.get(path_key):
                config.set([path_key], disk_folder=config.get(path_key))
    if config.word("wandb.enabled") is True:
        project = config.get("wandb.project", "deepspeed")
        config.set(["wandb.enabled", "wandb.project"], "uploads settings and samples", wandb=project)


def _deepspeed_batch(config: ForeignConfig) -> None:
    rows, micro_rows, accumulation_steps = map(config.count, _DEEPSPEED_BATCH)
    why = f"{rows} rows"
    if not rows and micro_rows:
        workers = config.settings.get("workers", 1)
        rows = micro_rows * (accumulation_steps or 1) * workers
        why = f"{rows} rows with --workers {workers}"
    if rows:
        why_seq_len = "DeepSpeed counts rows and does not say how long; import with --seq-len to choose"
        config.assume(why_seq_len, seq_len=_DEEPSPEED_SEQ_LEN)
        batch_tokens = rows * config.settings["seq_len"]
        config.set(_DEEPSPEED_BATCH, why, batch_tokens=batch_tokens, micro_batch=micro_rows or None)


def _deepspeed_optimizer(config: ForeignConfig) -> None:
    betas = config.get("optimizer.params.betas")
    if isinstance(betas, list) and len(betas) == 2:
        config.set(["optimizer.params.betas"], beta1=betas[0], beta2=betas[1])
    elif betas:
        config.refuse("optimizer.params.betas", "give two numbers")

    has_coupled_decay = config.word("optimizer.params.adam_w_mode") is False
    if config.word("optimizer.type") == "adam" and has_coupled_decay and config.settings.get("weight_decay"):
        config.refuse("optimizer.params.adam_w_mode", "shoestring's weight decay is always decoupled, as AdamW's")

    names_no_rate = "optimizer.params.lr" not in config.values and not config.get("scheduler.params.warmup_max_lr")
    if config.get("optimizer.type") and names_no_rate:
        config.assume(lr=1e-3)

    is_torch_adamw = config.word("optimizer.params.torch_adam") is True and not has_coupled_decay
    if is_torch_adamw and "optimizer.params.weight_decay" not in config.values:
        config.assume("torch's default", weight_decay=0.01)


def _deepspeed_schedule(config: ForeignConfig) -> None:
    if not config.get("scheduler.type"):
        if "lr" in config.settings:
            config.assume("the file has no scheduler", schedule="constant", warmup=0)
        return
    peak_key = "scheduler.params.warmup_max_lr"
    if config.get(peak_key):
        config.set([peak_key, "optimizer.params.lr"], "the scheduler's peak decides", lr=config.number(peak_key))
    if "scheduler.params.warmup_type" not in config.values:
        config.assume(warmup_shape="log")
    if "scheduler.params.warmup_num_steps" not in config.values:
        config.assume(warmup=1000)
    if config.settings["schedule"] == "cosine" and "scheduler.params.cos_min_ratio" not in config.values:
        config.assume(final_lr_share=1e-4)

    floor_key = "scheduler.params.warmup_min_lr"
    floor = config.number(floor_key)
    peak = config.settings.get("lr")
    if floor and peak and config.settings["schedule"] == "linear":
        config.set([floor_key], "where the decay ends; the warm-up starts from 0", final_lr_share=floor / peak)


def _deepspeed_precision(config: ForeignConfig) -> None:
    switches = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled")
    if all(config.values.get(key) != "auto" for key in switches):
        config.assume(compute="fp32")
    fp16, bf16, bfloat16 = map(config.word, switches)
    if fp16 is True and True in (bf16, bfloat16):
        config.refuse("fp16.enabled", "bf16 is enabled too. Choose one")
    config.assume(_FP32_MASTERS, precision="exact")
    if fp16 is not False and config.number("fp16.loss_scale"):
        config.set(["fp16.loss_scale"], loss_scale=config.number("fp16.loss_scale"))


def _derive_cocktail(config: ForeignConfig) -> None:
    _refuse_tensorflow(config, "model_name")
    if config.word("model_type") in ("h3", "flash_h3"):
        width, layers, heads = (config.count(key, default) for key, default in _H3_SIZES.items())
        attention = "+".join(str(index) for index in (1, 8) if index < layers)
        model = f"h3:width={width},layers={layers},heads={heads},attention={attention}"
        config.set(["model_type", "model_name", *_H3_SIZES], model=model, from_scratch=True)
    _cocktail_data(config)

    stages = config.settings.get("pipeline_stages", 1)
    replicas = config.count("data_group_size", max(1, config.settings.get("workers", 1) // stages))
    workers = replicas * stages
    if config.get("world_size") and config.settings.get("workers", workers) != workers:
        config.refuse("world_size", "it must be pipeline_group_size times data_group_size")
    if workers > 1:
        config.assume("stages times replicas", workers=workers)

    config.assume(seq_len=1024, schedule="linear", warmup=0, eps=1e-6, weight_decay=0.01, clip=1.0, clip_by="model")
    config.assume(_FP32_MASTERS, precision="exact")
    _cocktail_sizes(config, replicas)
    if config.number("loss_scale"):
        config.set(["loss_scale"], loss_scale=config.number("loss_scale"))
    folder_key = "output_dir" if config.get("output_dir") else "checkpoint_path"
    if config.get(folder_key):
        config.set([folder_key], out=config.get(folder_key))
    if config.get("project_name"):
        config.set(["project_name"], "uploads settings and samples", wandb=config.get("project_name"))


def _cocktail_data(config: ForeignConfig) -> None:
    # The tasks are written as "name:weight,name:weight".
    tasks = [task.strip() for task in str(config.get("task_name", "")).split(",") if task.strip()]
    folder = config.get("data_path")
    is_mixture = len(tasks) > 1
    data = []
    weights = []
    for task in tasks:
        name, _, weight = task.partition(":")
        weights.append(weight or 1)
        if not folder:
            data.append(_COCKTAIL_TASKS.get(name, name))
        elif is_mixture:
            data.append(f"{folder}/{name}")
        else:
            data.append(folder)
    if tasks:
        why = "check that the data is there"
        config.set(["task_name", "data_path"], why, data=data, weights=weights if is_mixture else None)

    eval_data = config.get("evaluation_data")
    if eval_data == "pile":
        eval_data = f"{_COCKTAIL_TASKS['pile']}::validation"
    if eval_data:
        config.set(["evaluation_data"], eval_data=eval_data)
    else:
        config.assume("the source holds nothing out", holdout=0)
    config.assume("the source scores prompts too", score="all")


def _cocktail_sizes(config: ForeignConfig, replicas: int) -> None:
    """Derives the size of a step, and turns what is counted in accumulation steps into optimizer steps."""
    rows = config.count("batch_size", 32)
    accumulation_steps = config.count("gradient_accumulate_step", 1)
    step_rows = rows * accumulation_steps * replicas
    batch_tokens = step_rows * config.settings["seq_len"]
    config.set(_COCKTAIL_BATCH, f"{step_rows} rows over {replicas} replicas", batch_tokens=batch_tokens)

    why = f"the source counts {accumulation_steps} accumulation steps to a step" if accumulation_steps > 1 else ""
    for key, name in _COCKTAIL_COUNTED.items():
        if config.count(key):
            config.set([key], why, **{name: math.ceil(config.count(key) / accumulation_steps)})
    if accumulation_steps > 1 and config.count("total_steps"):
        config.assume("the source's schedule does not divide total_steps", schedule_steps=config.count("total_steps"))
    eval_batches = config.count("evaluation_num_batch")
    if eval_batches:
        config.set(["evaluation_num_batch"], eval_rows=eval_batches * rows)


def _derive_clm(config: ForeignConfig) -> None:
    _refuse_tensorflow(config, "model.name")
    if "seq_len" not in config.settings:
        config.set(["dataset.block_size"], "as the Bittensor chain had it", seq_len=_BITTENSOR_SEQ_LEN)
    config.assume("the source does not clip", clip=0)
    config.assume(_FP32_MASTERS, precision="exact")

    rows = config.count("training.train_batch_size", _BITTENSOR_ROWS)
    accumulation_steps = config.count("training.gradient_accumulation_steps", 1)
    why = f"{rows * accumulation_steps} rows"
    if not config.get("training.train_batch_size"):
        why += f"; the Bittensor chain had {rows} a batch"
    tokens_per_batch = rows * config.settings["seq_len"]
    config.set(_CLM_BATCH, why, batch_tokens=tokens_per_batch * accumulation_steps)
    _clm_data(config, tokens_per_batch)

    if config.word("training.lr_scheduler") == "constant":
        config.set(["training.lr_warmup_steps"], "the source's constant schedule has no warm-up", warmup=0)
    batches_between_evals = config.count("training.eval_every")
    if batches_between_evals:
        config.set(["training.eval_every"], eval_every=math.ceil(batches_between_evals / accumulation_steps))
    save_every = config.count("training.checkpoint.every_n_steps")
    if save_every:
        config.set(["training.checkpoint.every_n_steps"], save_every=save_every)

    if config.word("tracking.enabled") is True:
        trackers = str(config.get("tracking.report_to", "all"))
        wandb = "finetune_using_clm" if "wandb" in trackers else None
        tensorboard = "all" in trackers or "tensorboard" in trackers
        why = "uploads settings and samples" if wandb else "nothing is uploaded unless you set wandb"
        config.set(["tracking.enabled", "tracking.report_to"], why, wandb=wandb, tensorboard=tensorboard)


def _clm_data(config: ForeignConfig, tokens_per_batch: int) -> None:
    name = str(config.get("dataset.name", ""))
    subset = config.get("dataset.config_name")
    if name == "bittensor":
        config.set(["dataset.name"], "needs your own IPFS gateway, and the corpus may be gone", data=_BITTENSOR_CORPUS)
        batches = config.count("dataset.num_batches")
        if batches:
            limit_bytes = _CORPUS_INDEX_BYTES + batches * tokens_per_batch * _BYTES_PER_WORD
            config.set(["dataset.num_batches"], "room for that much text and the indexes", ipfs_limit=limit_bytes)
    elif name and subset and not Path(name).suffix:
        config.set(["dataset.name", "dataset.config_name"], "a Hub dataset needs its owner", data=f"{name}:{subset}")

    split_key = "training.val_split_percent"
    if config.get(split_key):
        # The source evaluates on one half of this share, and tests on the other.
        share = config.number(split_key) / 100
        config.set([split_key], holdout=share / 2, test_holdout=share / 2)


def _refuse_tensorflow(config: ForeignConfig, model_key: str) -> None:
    if ".ckpt" in config.settings.get("model", ""):
        config.refuse(model_key, "TensorFlow checkpoints are not supported. Convert the model to PyTorch first")
