"""DeepSpeed's JSON."""

from typing import Any

from shoestring.contrib.importers.keys import FP32_MASTERS, OWN_SCALER, Ignored, Keys, Refused, Table

NAME = "DeepSpeed"
_SEQ_LEN = 1024
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OFFLOAD: dict[Any, Any] = {"cpu": {"offload": "host"}, "nvme": {"offload": "host"}, "none": {}}
_RECOMPUTE: dict[Any, Any] = {True: {"recompute": "on"}, False: {}}

TABLE: Table = {
    " ".join(_BATCH): Ignored("it gives no batch size by itself. Set batch_tokens"),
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
    "fp16.*": OWN_SCALER,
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


def derive(keys: Keys) -> None:
    _batch(keys)
    _optimizer(keys)
    _schedule(keys)
    if "gradient_clipping" not in keys.values:
        keys.assume("the file names no clip; DeepSpeed's newest releases then use 1.0, the others none", clip=0)
    elif keys.settings.get("clip"):
        keys.assume("DeepSpeed clips the whole model", clip_by="model")
    if "auto" not in [keys.values.get(f"{name}.enabled") for name in ("fp16", "bf16", "bfloat16")]:
        keys.assume(compute="fp32")
    if keys.word("fp16.enabled") is True and True in (keys.word("bf16.enabled"), keys.word("bfloat16.enabled")):
        keys.refuse("fp16.enabled", "bf16 is enabled too. Choose one")
    keys.assume(FP32_MASTERS, precision="exact")
    if keys.word("fp16.enabled") is not False and keys.number("fp16.loss_scale"):
        keys.set(["fp16.loss_scale"], loss_scale=keys.number("fp16.loss_scale"))
    for key in keys.values:
        if key.endswith(".device") and keys.word(key) == "nvme":
            keys.set([key], "the weights are parked there too", offload="disk")
            if folder := keys.get(path := key.removesuffix("device") + "nvme_path"):
                keys.set([path], disk_folder=folder)
    if keys.word("wandb.enabled") is True:
        project = keys.get("wandb.project", "deepspeed")
        keys.set(["wandb.enabled", "wandb.project"], "uploads settings and samples", wandb=project)


def _batch(keys: Keys) -> None:
    rows, micro_rows, accumulated = map(keys.count, _BATCH)
    why = f"{rows} rows"
    if not rows and micro_rows:
        workers = keys.settings.get("workers", 1)
        rows = micro_rows * (accumulated or 1) * workers
        why = f"{rows} rows with --workers {workers}"
    if rows:
        keys.assume(
            "DeepSpeed counts rows and does not say how long; import with --seq-len to choose", seq_len=_SEQ_LEN
        )
        keys.set(_BATCH, why, batch_tokens=rows * keys.settings["seq_len"], micro_batch=micro_rows or None)


def _optimizer(keys: Keys) -> None:
    if betas := keys.get(key := "optimizer.params.betas"):
        if isinstance(betas, list) and len(betas) == 2:
            keys.set([key], beta1=betas[0], beta2=betas[1])
        else:
            keys.refuse(key, "give two numbers")
    is_adam, is_torch = keys.word("optimizer.type") == "adam", keys.word("optimizer.params.torch_adam") is True
    if is_adam and keys.word(key := "optimizer.params.adam_w_mode") is False and keys.settings.get("weight_decay"):
        keys.refuse(key, "shoestring's weight decay is always decoupled, as AdamW's")
    if keys.get("optimizer.type") and "optimizer.params.lr" not in keys.values:
        keys.assume(lr=None if keys.get("scheduler.params.warmup_max_lr") else 1e-3)
    if is_torch and "optimizer.params.weight_decay" not in keys.values and keys.word(key) is not False:
        keys.assume("torch's default", weight_decay=0.01)


def _schedule(keys: Keys) -> None:
    if not keys.get("scheduler.type"):
        if "lr" in keys.settings:
            keys.assume("the file has no scheduler", schedule="constant", warmup=0)
        return
    if keys.get(key := "scheduler.params.warmup_max_lr"):
        keys.set([key, "optimizer.params.lr"], "the scheduler's peak decides", lr=keys.number(key))
    defaults: dict[str, dict[str, Any]] = {"warmup_type": {"warmup_shape": "log"}, "warmup_num_steps": {"warmup": 1000}}
    if keys.settings["schedule"] == "cosine":
        defaults["cos_min_ratio"] = {"final_lr_share": 1e-4}
    for name, settings in defaults.items():
        if f"scheduler.params.{name}" not in keys.values:
            keys.assume(**settings)
    floor, peak = keys.number(key := "scheduler.params.warmup_min_lr"), keys.settings.get("lr")
    if floor and peak and keys.settings["schedule"] == "linear":
        keys.set([key], "where the decay ends; the warm-up starts from 0", final_lr_share=floor / peak)
