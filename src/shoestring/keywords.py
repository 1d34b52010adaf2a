"""The keywords of each public function, for editors and type checkers.

docs/generate_settings.py writes this file from config/settings.py and the commands in cli.py. Do not edit it.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from shoestring.config import Data, Name


class _Model(TypedDict, total=False):
    checkpoint: Literal["auto", "last", "best"]
    revision: str | None
    tokenizer: Name | None
    architecture: Name | None
    from_scratch: bool
    add_tokens: str | Sequence[str]
    router_loss: float | None
    trust_remote_code: bool
    guide: Name | None
    chunk_tokens: int | None
    guide_loss: Literal["tokens", "mse"]
    freeze_small: bool


class _Data(TypedDict, total=False):
    seq_len: int | None
    batch_tokens: int | None
    holdout: float | None
    eval_data: Data | None
    test_holdout: float
    test_data: Data | None
    weights: float | Sequence[float]
    max_examples: int | None
    pack: bool
    shuffle: bool
    order: Name | None
    columns: str | Sequence[str]
    assistant: str | Sequence[str]
    chat_template: Name | None
    score: Literal["replies", "all"]
    special_tokens: bool
    clean_text: bool
    skip_bad: bool
    encoding: str | None
    ipfs_gateway: str | None
    ipfs_limit: int | str


class _Optimizer(TypedDict, total=False):
    steps: int | None
    epochs: int | None
    lr: float | None
    schedule: Literal["constant", "linear", "cosine", "cosine-restarts", "polynomial"]
    warmup: int | None
    warmup_shape: Literal["linear", "log"]
    schedule_steps: int | None
    final_lr_share: float
    cycles: int
    power: float
    optimizer: Literal["adamw", "sgd"]
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    momentum: float
    nesterov: bool
    label_smoothing: float
    clip: float
    clip_by: Literal["block", "model"]


class _Precision(TypedDict, total=False):
    precision: Literal["auto", "compact", "exact"]
    compute: Literal["auto", "fp32", "bf16", "fp16", "fp8"]
    loss_scale: float | None


class _Freeze(TypedDict, total=False):
    freeze: Literal["none", "static", "random", "blocks"]
    freeze_every: int
    freeze_first: float
    freeze_last: float
    train_blocks: int
    freeze_names: str | Sequence[str]


class _Sync(TypedDict, total=False):
    sync: Literal["exact", "local", "cocktail", "trickle"]
    sync_warmup: int
    sync_stride: int | None
    sync_top: float | None
    sync_bits: int | None
    sync_gain: float | None


class _Memory(TypedDict, total=False):
    device: Literal["auto", "cpu", "cuda"]
    gpu_memory: int | str | None
    host_memory: int | str | None
    offload: Literal["auto", "none", "host", "disk"]
    disk_folder: Name | None
    recompute: Literal["auto", "on", "off"]
    micro_batch: int | None
    compile: Literal["auto", "on", "off"]


class _Parallel(TypedDict, total=False):
    workers: int | None
    pipeline_stages: int
    shard: bool
    interface: str | None
    max_restarts: int


class _Checkpoint(TypedDict, total=False):
    save_every: int | None
    save_interval: float | str | None
    keep: int
    eval_every: int | None
    eval_rows: int | None
    stop_at_loss: float | None
    time_limit: float | str | None


class _Report(TypedDict, total=False):
    tensorboard: bool
    wandb: str | None
    profile: bool
    attention_layers: int | Sequence[int]
    attention_heads: int | Sequence[int]


class _Resume(TypedDict, total=False):
    if_exists: Literal["refuse", "resume", "new"]
    accept_data_change: bool


class _Eval(TypedDict, total=False):
    stride: int | None


class _Sampling(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    repetition_penalty: float
    ban: str | Sequence[str]
    system: str | None
    prompt_format: Literal["auto", "chat", "text"]
    compare: bool
    base: Name | None


class _Export(TypedDict, total=False):
    format: Literal["hf", "split", "layers"]
    dtype: Literal["same", "bf16", "fp16", "fp32"]
    push: str | None
    public: bool


class TrainSettings(
    _Model,
    _Data,
    _Optimizer,
    _Precision,
    _Freeze,
    _Sync,
    _Memory,
    _Parallel,
    _Checkpoint,
    _Report,
    _Resume,
    total=False,
):
    config: Name | None
    out: Name | None
    seed: int


class ResumeSettings(
    _Model,
    _Data,
    _Optimizer,
    _Precision,
    _Freeze,
    _Sync,
    _Memory,
    _Parallel,
    _Checkpoint,
    _Report,
    total=False,
):
    config: Name | None
    accept_data_change: bool
    seed: int


class PlanSettings(
    _Model,
    _Data,
    _Optimizer,
    _Precision,
    _Freeze,
    _Sync,
    _Memory,
    _Parallel,
    _Checkpoint,
    _Report,
    _Resume,
    total=False,
):
    config: Name | None
    seed: int
    out: Name | None


class PreviewSettings(_Model, _Data, total=False):
    config: Name | None
    seed: int


class EvalSettings(_Model, _Data, _Precision, _Memory, _Eval, total=False):
    config: Name | None


class GenerateSettings(_Model, _Sampling, total=False):
    config: Name | None
    seed: int
    special_tokens: bool
    compute: Literal["auto", "fp32", "bf16", "fp16", "fp8"]
    device: Literal["auto", "cpu", "cuda"]


class ChatSettings(_Model, _Sampling, total=False):
    config: Name | None
    seed: int
    special_tokens: bool
    compute: Literal["auto", "fp32", "bf16", "fp16", "fp8"]
    device: Literal["auto", "cpu", "cuda"]


class ExportSettings(_Model, _Export, total=False):
    config: Name | None
    seed: int


class ImportConfigSettings(TypedDict, total=False):
    config: Name | None
    seq_len: int | None
    workers: int | None
