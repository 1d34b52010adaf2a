"""Every setting outside the data's, in the groups that `--help` shows."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from shoestring.config.section import Bytes, Seconds, Section, Texts, setting

Precision = Literal["compact", "exact"]
Compute = Literal["fp32", "bf16", "fp16", "fp8"]
Schedule = Literal["constant", "linear", "cosine", "cosine-restarts", "polynomial"]


def _known_device(name: object) -> object:
    kind = str(name).lower().partition(":")[0]
    if kind in ("tpu", "xla"):
        raise ValueError("TPUs are not supported. shoestring runs on NVIDIA GPUs and on CPUs")
    if kind == "mps":
        raise ValueError("Apple's GPUs are not supported. Use --device cpu")
    if kind in ("cuda", "gpu") and name != "cuda":
        raise ValueError("give cuda, and choose among GPUs with the variable CUDA_VISIBLE_DEVICES")
    return name


class JobConfig(Section):
    """The job"""

    model: str | None = setting(None, "A Hub id, a model folder or a run folder.")
    data: Texts = setting((), "Files, folders, globs, URLs or Hub datasets.")
    out: str | None = setting(None, "The run folder to create.")
    seed: int = setting(
        0, "Fixes every random draw: the split, the order, dropout, rounding and sampling.", ge=0, lt=2**32
    )


class ModelConfig(Section):
    """Model"""

    checkpoint: Literal["auto", "last", "best"] = setting(
        "auto",
        "Which weights to take from a run folder: its result, the newest, or those with the lowest held-out loss.",
    )
    revision: str | None = setting(None, "The branch, tag or commit of a Hub model.")
    tokenizer: str | None = setting(None, "Take the tokenizer from this model or folder.")
    architecture: str | None = setting(None, "Take config.json from this model, folder or file.")
    from_scratch: bool = setting(False, "Start from random weights instead of the model's.")
    add_tokens: Texts = setting((), "Tokens to add to the vocabulary; the embeddings grow to hold them.")
    router_loss: float | None = setting(
        None,
        "Weight of a mixture of experts' balancing loss. By default it is the config's router_aux_loss_coef "
        "if that has output_router_logits on, and otherwise 0.",
        ge=0,
    )
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")
    guide: str | None = setting(
        None, "Train the chunked model, with this larger model guiding MODEL from one vector a chunk."
    )
    chunk_tokens: int | None = setting(None, "With --guide, the tokens in a chunk. By default 7.", ge=1, le=4096)
    guide_loss: Literal["tokens", "mse"] = setting(
        "tokens", "With --guide: tokens is the usual loss; mse trains only the guide, to predict its next chunk."
    )
    freeze_small: bool = setting(False, "With --guide, train only the guide and leave MODEL as it is.")


class OptimizerConfig(Section):
    """What is learned"""

    steps: int | None = setting(None, "Length of the run in optimizer steps. Overrides --epochs.", ge=1)
    epochs: int | None = setting(None, "Passes over the data. By default 2 for small data, else 1.", ge=1)
    lr: float | None = setting(None, "Peak learning rate. By default it follows the model's width.", ge=0)
    schedule: Schedule = setting("cosine", "How the learning rate falls after the warm-up.")
    warmup: int | None = setting(
        None, "Steps over which the learning rate rises from 0. By default 3% of the run, at most 100.", ge=0
    )
    warmup_shape: Literal["linear", "log"] = setting("linear", "How the learning rate rises during the warm-up.")
    schedule_steps: int | None = setting(
        None, "Steps over which the learning rate's schedule runs. By default the whole run.", ge=1
    )
    final_lr_share: float = setting(0.0, "The share of --lr at which the schedule ends.", ge=0, le=1)
    cycles: int = setting(2, "Cosines in the cosine-restarts schedule.", ge=1)
    power: float = setting(2.0, "Exponent of the polynomial schedule.", gt=0)
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The optimizer. sgd keeps no state unless it has --momentum.")
    weight_decay: float = setting(0.0, "Weight decay, applied to all but biases and norms.", ge=0)
    beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", ge=0, lt=1)
    beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", ge=0, lt=1)
    eps: float = setting(1e-8, "AdamW's epsilon.", gt=0)
    momentum: float = setting(0.0, "SGD's momentum.", ge=0, lt=1)
    nesterov: bool = setting(False, "Use Nesterov's form of SGD's momentum.")
    label_smoothing: float = setting(0.0, "Share of each target spread over all tokens, in training only.", ge=0, lt=1)
    clip: float = setting(1.0, "Limit on the gradient's norm; 0 turns clipping off.", ge=0)
    clip_by: Literal["block", "model"] = setting(
        "block",
        "block clips each block's gradient as it finishes; model clips all together, at 4 more bytes a parameter.",
    )


class PrecisionConfig(Section):
    """Number formats"""

    precision: Literal["auto", Precision] = setting(
        "auto",
        "How weights and moments are stored: compact is 4.1 bytes a parameter, exact is 12. "
        "auto is compact on a GPU, and on a CPU that has bf16.",
    )
    compute: Literal["auto", Compute] = setting(
        "auto", "What the matrix products run in. auto is bf16 where the device has it, and never fp8."
    )
    loss_scale: float | None = setting(None, "A fixed loss scale for fp16. By default it adapts.", gt=0)


class FreezeConfig(Section):
    """Freezing"""

    freeze: Literal["none", "static", "random", "blocks"] = setting(
        "none",
        "Train a part at a time: random freezes large matrices by lot and draws again; "
        "static draws once; blocks trains a few blocks.",
    )
    freeze_every: int = setting(100, "Under --freeze random or blocks, the steps between draws.", ge=1)
    freeze_first: float = setting(
        0.85,
        "Under --freeze random or static, the chance that a matrix of the first inner block is frozen.",
        ge=0,
        le=1,
    )
    freeze_last: float = setting(
        0.70, "Under --freeze random or static, the chance that a matrix of the last inner block is frozen.", ge=0, le=1
    )
    train_blocks: int = setting(2, "Blocks that train at a time under --freeze blocks.", ge=1)
    freeze_names: Texts = setting((), "Never train the weights whose names match these patterns, such as '*embed*'.")


class SyncConfig(Section):
    """How replicas agree"""

    sync: Literal["exact", "local", "cocktail", "trickle"] = setting(
        "exact",
        "How replicas agree: exact averages every gradient; cocktail and trickle are for slow links; "
        "local averages only to save.",
    )
    sync_warmup: int = setting(0, "Steps that run as --sync exact before another mode takes over.", ge=0)
    sync_stride: int | None = setting(
        None, "A step exchanges one weight in so many. By default 10 for cocktail, 14 for trickle.", ge=1
    )
    sync_top: float | None = setting(
        None,
        "Share of a step's changes that is sent, largest first. By default 0.2 for cocktail, 1 for trickle.",
        gt=0,
        le=1,
    )
    sync_bits: int | None = setting(
        None, "Bits for each change sent: 1 to 8, or 32. By default 4 for cocktail, 1 for trickle.", ge=1, le=32
    )
    sync_gain: float | None = setting(
        None, "Factor on the change that replicas agree on. By default 1 for cocktail, 1.4 for trickle.", gt=0
    )


class ParallelConfig(Section):
    """Several processes"""

    workers: int | None = setting(
        None,
        "Processes on this machine. By default one a GPU, or one on a CPU. Under torchrun, --nproc-per-node decides.",
        ge=1,
    )
    pipeline_stages: int = setting(1, "Split the model's blocks over so many workers, as a pipeline.", ge=1)
    shard: bool = setting(True, "Under --sync exact with no pipeline, each worker holds only its share of the model.")
    interface: str | None = setting(
        None,
        "The network interface between machines, such as eth0. By default the one that leads to the first machine.",
    )
    max_restarts: int = setting(3, "How many times to restart from the last checkpoint when a worker dies.", ge=0)


class MemoryConfig(Section):
    """Where it runs (changes speed, not what is learned)"""

    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_known_device)] = setting(
        "auto", "Where to compute. auto is the GPU if there is one."
    )
    gpu_memory: Bytes | None = setting(None, "GPU memory budget, such as 23GiB. By default what is free.")
    host_memory: Bytes | None = setting(None, "RAM budget, such as 28GiB. By default what is free.")
    offload: Literal["auto", "none", "host", "disk"] = setting(
        "auto",
        "Where to park state off the device. auto parks only what does not fit, in RAM and then on disk; "
        "host and disk park all that they can.",
    )
    disk_folder: str | None = setting(
        None, "The folder for state that is parked on disk; a fast SSD is best. By default beside the run."
    )
    recompute: Literal["auto", "on", "off"] = setting(
        "auto", "Recompute activations in backward to save memory. auto does so for only as many blocks as it must."
    )
    micro_batch: int | None = setting(None, "Rows computed at once. By default the planner picks.", ge=1)
    compile: Literal["auto", "on", "off"] = setting(
        "auto", "Use torch.compile. auto does so when the run is long enough to repay it."
    )


class CheckpointConfig(Section):
    """Saving and stopping"""

    save_every: int | None = setting(None, "Write a checkpoint every so many steps.", ge=1)
    save_interval: Seconds | None = setting(
        None, "Time between checkpoints, such as 30m. By default 15 minutes, or ten times what a save takes if longer."
    )
    keep: int = setting(
        2, "Newest checkpoints to keep, beside the best. With 0, one is written only to stop early.", ge=0
    )
    eval_every: int | None = setting(
        None, "Steps between evaluations. By default a few a run, where they cost little.", ge=1
    )
    eval_rows: int | None = setting(None, "Evaluate on at most so many held-out rows of each source.", ge=1)
    stop_at_loss: float | None = setting(None, "Finish once the held-out loss is below this.", gt=0)
    time_limit: Seconds | None = setting(None, "Save and stop this long after the command starts, such as 8h.")


class ResumeConfig(Section):
    """Resuming"""

    accept_data_change: bool = setting(
        False, "Go on from the saved weights and optimizer state although the data now gives other tokens."
    )


class EvalConfig(Section):
    """Evaluation"""

    stride: int | None = setting(
        None, "Tokens between the starts of windows of text. By default they don't overlap.", ge=1
    )
