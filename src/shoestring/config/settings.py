"""Every setting, with its type, default and help, in the sections that `--help` shows.

A field here is at once a flag, a key of a settings file and a Python keyword. After changing one, run
`python docs/generate_settings.py`, which rewrites the settings page and keywords.py.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)
from pydantic.fields import FieldInfo

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# Each pair is two ways to decide one thing, so only one of the two may be given.
DATA_ALTERNATIVES = (("order", "weights"), ("eval_data", "holdout"), ("test_data", "test_holdout"))

Precision = Literal["compact", "exact"]
Compute = Literal["fp32", "bf16", "fp16", "fp8"]
Schedule = Literal["constant", "linear", "cosine", "cosine-restarts", "polynomial"]


class Section(BaseModel):
    """Settings that one part of the product reads. The docstring titles the group in `--help`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting. `description` is its help, and `limits` are pydantic's bounds, such as `ge`."""
    return Field(default, description=description, **limits)


def default_text(field: FieldInfo) -> str:
    """Returns a setting's default as it would be typed, or an empty string where it has none."""
    match field.default:
        case None:
            return ""
        case bool(value):
            return "on" if value else "off"
        case tuple(values):
            return " ".join(map(str, values))
        case value if field.annotation is ByteSize:
            return f"{value / 2**30:g}GiB"
        case value:
            return f"{value:g}" if isinstance(value, float) else str(value)


def _has_unit(size: int) -> int:
    if size < 2**20:
        raise ValueError("give a size with its unit, such as 23GiB")
    return int(size)


def _to_seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?) *(s|m|min|h|d|)", value.strip().lower())
    if not match:
        raise ValueError("give a time such as 90s, 30m, 12h or 2d")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def _to_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _known_device(name: object) -> object:
    kind = str(name).lower().partition(":")[0]
    if kind in ("tpu", "xla"):
        raise ValueError("TPUs are not supported. shoestring runs on NVIDIA GPUs and on CPUs")
    if kind == "mps":
        raise ValueError("Apple's GPUs are not supported. Use --device cpu")
    if kind in ("cuda", "gpu") and name != "cuda":
        raise ValueError("give cuda, and choose among GPUs with the variable CUDA_VISIBLE_DEVICES")
    return name


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("give an encoding such as utf-8, cp1252 or shift_jis") from None
    return name


Bytes = Annotated[ByteSize, AfterValidator(_has_unit)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_to_seconds)]
AS_LIST = BeforeValidator(_to_list)  # One value stands for a list of one.
Texts = Annotated[tuple[str, ...], AS_LIST]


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
        "Train a part at a time: random freezes a random choice of large matrices and draws again; "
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
    max_restarts: int = setting(
        3,
        "How many times to restart from the last checkpoint when a worker dies. "
        "Under torchrun, its own option of this name decides.",
        ge=0,
    )


class MemoryConfig(Section):
    """Where it runs (changes speed, not what is learned)"""

    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_known_device)] = setting(
        "auto", "Where to compute. auto is the GPU if there is one."
    )
    gpu_memory: Bytes | None = setting(None, "GPU memory budget, such as 23GiB. By default what is free.")
    host_memory: Bytes | None = setting(None, "RAM budget, such as 28GiB. By default what is free.")
    offload: Literal["auto", "none", "host", "disk"] = setting(
        "auto",
        "Where to offload weights and optimizer state. auto offloads only what does not fit, to RAM and then to disk; "
        "host and disk offload all that they can.",
    )
    disk_folder: str | None = setting(
        None, "The folder for state that is offloaded to disk; a fast SSD is best. By default beside the run."
    )
    recompute: Literal["auto", "on", "off"] = setting(
        "auto",
        "Activation checkpointing: recompute activations in backward to save memory. "
        "auto does so for only as many blocks as it must.",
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

    if_exists: Literal["refuse", "resume", "new"] = setting(
        "refuse",
        "What to do if --out already holds a run: resume continues it, or gives its result if it is finished; "
        "new trains in a numbered folder beside it. No choice deletes a run.",
    )
    accept_data_change: bool = setting(
        False, "Go on from the saved weights and optimizer state although the data now gives other tokens."
    )


class EvalConfig(Section):
    """Evaluation"""

    stride: int | None = setting(
        None, "Tokens between the starts of windows of text. By default they don't overlap.", ge=1
    )


class DataConfig(Section):
    """Data"""

    seq_len: int | None = setting(None, "Tokens in a row. By default it follows the data and the model.", ge=2)
    batch_tokens: int | None = setting(
        None, "Tokens in an optimizer step, in whole rows. By default it follows the size of the data.", ge=1
    )
    holdout: float | None = setting(
        None, "Share held out for evaluation; 0 for none. By default 0.05, up to 131,072 tokens a source.", ge=0, lt=1
    )
    eval_data: Texts = setting((), "Evaluate on these sources instead of holding data out.")
    test_holdout: float = setting(0.0, "Share held out to be scored once, at the end.", ge=0, lt=1)
    test_data: Texts = setting((), "Sources to score once, at the end.")
    weights: Annotated[tuple[PositiveFloat, ...], AS_LIST] = setting(
        (), "One number a source: its share of the rows. By default every example is used once an epoch."
    )
    max_examples: int | None = setting(None, "Use only the first so many examples of each source.", ge=1)
    pack: bool = setting(True, "Put several short examples in a row; they cannot see each other.")
    shuffle: bool = setting(True, "Reshuffle for each epoch. Without it, the order is the files'.")
    order: str | None = setting(None, "A file of example numbers, from 0, to train on in that order.")
    columns: Texts = setting((), "The column of texts or conversations; or those of the prompt, then the reply's.")
    assistant: Texts = setting((), "In chat logs with names of their own: who gives the replies. Others are the user.")
    chat_template: str | None = setting(None, "A Jinja file, or chatml, headings or plain. By default the model's own.")
    score: Literal["replies", "all"] = setting("replies", "Which tokens of a conversation are learned.")
    special_tokens: bool = setting(False, "Read strings such as <|endoftext|> in the data as tokens, not as text.")
    clean_text: bool = setting(False, "Strip Markdown from documents and repair mojibake.")
    skip_bad: bool = setting(False, "Skip and count records that cannot be read, instead of stopping.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = setting(
        None, "The encoding of the files that are not Unicode. By default it is detected."
    )
    ipfs_gateway: str | None = setting(None, "The gateway for ipfs:// sources. By default $IPFS_GATEWAY or kubo's.")
    ipfs_limit: Bytes = setting(2**30, "The most to fetch for an ipfs:// source, such as 200MiB.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.holdout or 0) + self.test_holdout >= 1:
            raise ValueError("--holdout and --test-holdout together leave nothing to train on.")
        for first, second in DATA_ALTERNATIVES:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"Give --{first} or --{second}, not both.".replace("_", "-"))
        return self


class ReportConfig(Section):
    """Reports"""

    tensorboard: bool = setting(False, "Also log to TensorBoard, in RUN/tensorboard.")
    wandb: str | None = setting(None, "Also log to this Weights & Biases project. Uploads settings and samples.")
    profile: bool = setting(False, "Trace two steps to RUN/trace.json, and print where the time and FLOPs go.")
    attention_layers: Annotated[tuple[int, ...], AS_LIST] = setting(
        (), "Draw the attention of these layers in the report; 0 is the first, -1 the last.", max_length=16
    )
    attention_heads: Annotated[tuple[NonNegativeInt, ...], AS_LIST] = setting(
        (0,), "The heads to draw in each of the --attention-layers.", min_length=1, max_length=16
    )


class SamplingConfig(Section):
    """Generation"""

    max_tokens: int = setting(512, "Most tokens in a reply.", ge=1)
    temperature: float = setting(0.7, "Randomness of a reply: higher is more random, and 0 is greedy.", ge=0, le=100)
    top_p: float = setting(0.9, "Draw from the likeliest tokens that add up to this probability.", gt=0, le=1)
    top_k: int | None = setting(None, "Draw from at most so many tokens.", ge=1)
    repetition_penalty: float = setting(1.0, "Above 1, tokens already used become less likely.", ge=0.01, le=100)
    ban: Texts = setting((), "Words or phrases that a reply must not hold, in any letter case.")
    system: str | None = setting(None, "The system prompt of a conversation.")
    prompt_format: Literal["auto", "chat", "text"] = setting(
        "auto", "Answer the prompt as a chat, or continue it as text. auto follows the training."
    )
    compare: bool = setting(False, "Show the base model's reply beside the tuned one's.")
    base: str | None = setting(
        None, "Show this model's reply beside the tuned one's, instead of the model that the run began with."
    )


class ExportConfig(Section):
    """Export"""

    format: Literal["hf", "split", "layers"] = setting(
        "hf", "hf is a Hugging Face folder; split has a file a tensor; layers has a file a block."
    )
    dtype: Literal["same", "bf16", "fp16", "fp32"] = setting(
        "same", "The type of the exported weights. Any rounding is stochastic."
    )
    push: str | None = setting(None, "Also upload to this Hub repository, such as me/my-model.")
    public: bool = setting(False, "Make the repository of --push public. By default it is private.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.public and not self.push:
            raise ValueError("--public needs a repository: add --push NAME.")
        if self.push and self.format != "hf":
            raise ValueError("--push uploads only --format hf, which is what the Hub's users can load.")
        return self
