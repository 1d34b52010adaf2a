"""CocktailSGD's arguments, as JSON."""

import math
from typing import Any

from shoestring.contrib.importers.keys import FP32_MASTERS, NO_TENSORFLOW, OWN_SCALER, Ignored, Keys, Table

NAME = "CocktailSGD"
_BATCH = ("batch_size", "gradient_accumulate_step")
_H3_SIZES = {"embedding_dim": 768, "num_layers": 4, "num_heads": 12}
_TASKS = {
    "pile": "EleutherAI/pile",
    "rp_sample": "togethercomputer/RedPajama-Data-1T-Sample",
    "p3": "Muennighoff/P3",
    "cot": "data/mmlu-cot.json",
    "ni": "natural-instructions",
    "natural_instructions": "natural-instructions",
}
# The source counts these in accumulation steps.
_COUNTED = {
    "total_steps": "steps",
    "checkpoint_steps": "save_every",
    "evaluation_steps": "eval_every",
    "train_warmup_steps": "sync_warmup",
}
_EXACT: dict[str, Any] = {"sync": "exact"}

TABLE: Table = {
    "model_name": "model",
    "tokenizer_name": "tokenizer",
    "load_pretrained_model": {True: {}, False: {"from_scratch": True}},
    "model_type max_layers " + " ".join(_H3_SIZES): Ignored("the model's own config decides"),
    "seq_length": "seq_len",
    "world_size": "workers",
    "pipeline_group_size": "pipeline_stages",
    "data_group_size": Ignored("it follows from the workers and the stages"),
    "dp_mode": {
        "allreduce": _EXACT | {"shard": False},
        "sharded_ps": _EXACT,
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
    " ".join([*_COUNTED, *_BATCH, "evaluation_num_batch", "loss_scale"]): Ignored("left to shoestring's default"),
    "task_name data_path evaluation_data": Ignored("no task is named"),
    "fp16": {True: {"compute": "fp16"}, False: {}},
    "initial_loss_scale min_loss_scale loss_scale_window hysteresis": OWN_SCALER,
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


def derive(keys: Keys) -> None:
    _model(keys)
    _data(keys)
    stages = keys.settings.get("pipeline_stages", 1)
    replicas = keys.count("data_group_size", max(1, keys.settings.get("workers", 1) // stages))
    if replicas * stages > 1 or "workers" in keys.settings:
        if keys.settings.get("workers", replicas * stages) != replicas * stages and keys.get("world_size"):
            keys.refuse("world_size", "it must be pipeline_group_size times data_group_size")
        keys.assume("stages times replicas", workers=replicas * stages)
    keys.assume(seq_len=1024, schedule="linear", warmup=0, eps=1e-6, weight_decay=0.01, clip=1.0, clip_by="model")
    keys.assume(FP32_MASTERS, precision="exact")
    rows, accumulated = keys.count("batch_size", 32), keys.count("gradient_accumulate_step", 1)
    all_rows = rows * accumulated * replicas
    keys.set(_BATCH, f"{all_rows} rows over {replicas} replicas", batch_tokens=all_rows * keys.settings["seq_len"])
    why = f"the source counts {accumulated} accumulation steps to a step" if accumulated > 1 else ""
    for key, name in _COUNTED.items():
        if count := keys.count(key):
            keys.set([key], why, **{name: math.ceil(count / accumulated)})
    if accumulated > 1:
        keys.assume(
            "the source's schedule does not divide total_steps", schedule_steps=keys.count("total_steps") or None
        )
    if batches := keys.count("evaluation_num_batch"):
        keys.set(["evaluation_num_batch"], eval_rows=batches * rows)
    if keys.number("loss_scale"):
        keys.set(["loss_scale"], loss_scale=keys.number("loss_scale"))
    if folder := next(filter(keys.get, ("output_dir", "checkpoint_path")), None):
        keys.set([folder], out=keys.get(folder))
    if project := keys.get("project_name"):
        keys.set(["project_name"], "uploads settings and samples", wandb=project)


def _model(keys: Keys) -> None:
    if ".ckpt" in keys.settings.get("model", ""):
        keys.refuse("model_name", NO_TENSORFLOW)
    if keys.word("model_type") in ("h3", "flash_h3"):
        width, layers, heads = (keys.count(key, default) for key, default in _H3_SIZES.items())
        attention = "+".join(str(index) for index in (1, 8) if index < layers)
        model = f"h3:width={width},layers={layers},heads={heads},attention={attention}"
        keys.set(["model_type", "model_name", *_H3_SIZES], model=model, from_scratch=True)


def _data(keys: Keys) -> None:
    if tasks := [task.strip().partition(":") for task in str(keys.get("task_name", "")).split(",") if task.strip()]:
        folder, is_mixture = keys.get("data_path"), len(tasks) > 1
        data = [
            (f"{folder}/{name}" if is_mixture else folder) if folder else _TASKS.get(name, name) for name, *_ in tasks
        ]
        weights = [weight or 1 for *_, weight in tasks] if is_mixture else None
        keys.set(["task_name", "data_path"], "check that the data is there", data=data, weights=weights)
    if name := keys.get("evaluation_data"):
        keys.set(["evaluation_data"], eval_data=f"{_TASKS[name]}::validation" if name == "pile" else name)
    else:
        keys.assume("the source holds nothing out", holdout=0)
    keys.assume("the source scores prompts too", score="all")
