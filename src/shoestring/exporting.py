"""The work of `export`: a model folder that can be handed to anyone, with its card, pushed to the Hub when asked.

Weights are read, rounded and written a tensor at a time. The folder gets its name only once it has loaded back as it
was written. The card names no data and no local path, because it may be published.
"""

import math
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import HfApi
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from shoestring import atomic
from shoestring.compat import fp32_modules
from shoestring.config import Config, Name
from shoestring.contrib import legacy_checkpoints
from shoestring.contrib.legacy_checkpoints import Files
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.build import auto_class
from shoestring.modeling.hub import loading, no_progress_bars
from shoestring.modeling.lazy_load import LazyTensor, LazyWeights, meta_copy, to_checkpoint_keys
from shoestring.modeling.load import load_model, unused_tensors
from shoestring.modeling.resolve import ModelSource, find_model, has_own_code, load_tokenizer
from shoestring.modeling.save import Description, TrainingMetadata, describe, published_files, token_list, write_shards
from shoestring.modeling.tokenizer import TEMPLATE_FOLDER, TOKENIZER_FILES
from shoestring.optim.quantize import derive_seed, draw_noise, stochastic_round_bf16
from shoestring.planner.plan import DTYPES
from shoestring.terminal import note, progress_bar

_CHAT_PROMPT = (
    'turns = [{"role": "user", "content": "Hello!"}]',
    'inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")',
)
_TEXT_PROMPT = ('inputs = tokenizer("Once upon a time", return_tensors="pt")',)
# These files of an older push would be loaded instead of the new ones, or beside them.
_REPLACED_FILES = ["model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*"]
_GROUPS_AT_ONCE = 2**14  # That is a million values, so that the temporaries of rounding stay in the cache.

Values = Callable[[str], Tensor]  # It returns the tensor to export for a name in the model's state dict.


@dataclass(frozen=True)
class Export:
    """What `export` returns."""

    folder: Path
    url: str | None = None  # This is set if the model was pushed.
    format: str = "hf"


def export_model(config: Config, folder: Name | None) -> Export:
    """Writes the config's model to the new or empty `folder`."""
    if not (config.job.model and folder):
        raise UserError("Name the model and a new folder, as in: shoestring export runs/mine my-model")
    target = Path(folder).expanduser()
    _check_unused(target)
    source = find_model(config.job.model, config.model)
    tokenizer = load_tokenizer(source)
    repository = config.exporting.push
    public = config.exporting.public
    if repository:
        open_repository(repository, public)  # A refusal should come before the work.
    try:
        _write(target, source, tokenizer, config)
    except (OSError, SafetensorError) as error:
        raise ShoestringError(f"Could not write {target}: {getattr(error, 'strerror', None) or error}.") from error
    url = push(target, repository, public) if repository else None
    return Export(target, url, config.exporting.format)


def _check_unused(target: Path) -> None:
    if target.resolve() == Path.cwd():
        raise UserError("An export cannot replace the current folder. Name a new one.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something, and an export overwrites nothing. Name a new folder.")


def _write(target: Path, source: ModelSource, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    stored = source.config.dtype or torch.float32
    dtype = DTYPES.get(config.exporting.dtype, stored)
    # Many tokenizers know a few tokens that their model lacks, and new rows would change its predictions.
    vocabulary = len(tokenizer) if config.model.add_tokens or config.model.tokenizer else 0
    lazy_weights: LazyWeights = {}
    loaded_dtype = stored if dtype == stored else torch.float32
    model = load_model(source, loaded_dtype, vocabulary, config.job.seed, lazy_weights)
    narrower = None if dtype in (stored, torch.float32) else dtype
    value_of = _values(model, lazy_weights, narrower, config.job.seed)

    training = TrainingMetadata.of(source)
    if training and Path(training.base_model).is_absolute():  # A local path must not be published.
        training = replace(training, base_model="")
    description = describe(source, model, tokenizer, dtype)
    with atomic.new_folder(target.resolve()) as folder:
        description.write(folder, training)
        if config.exporting.format != "hf":
            _write_torch_files(folder, config.exporting.format, model, value_of)
        else:
            _write_safetensors(folder, model, value_of, unused_tensors(source, dtype))
            name = config.exporting.push or target.resolve().name
            card = model_card(name, model, tokenizer, dtype, training, description)
            (folder / "README.md").write_text(card, encoding="utf-8")
            trusts = config.model.trust_remote_code
            difference = _difference(folder, model, value_of, tokenizer, description.stop_tokens, trusts)
            if difference:
                raise ShoestringError(f"transformers loads the export with another {difference}, so it was not kept.")
        _check_unused(target)  # Something may have been put there in the meantime.


def _values(model: PreTrainedModel, lazy_weights: LazyWeights, narrower: torch.dtype | None, seed: int) -> Values:
    """Returns a function that reads a tensor and rounds it to `narrower`, so that the model need not fit in RAM."""
    tensors = model.state_dict(keep_vars=True)
    first_names = {weight: name for name, weight in model.named_parameters()}
    kept_in_fp32 = fp32_modules(model)

    def value_of(name: str) -> Tensor:
        tensor = tensors[name]
        if not isinstance(tensor, nn.Parameter):
            return tensor
        name = first_names[tensor]  # Tied weights must be rounded alike.
        value = lazy_weights[name]() if name in lazy_weights else tensor.detach()
        if narrower is None or not kept_in_fp32.isdisjoint(name.split(".")):
            return value
        return _rounded(name, value, narrower, seed)

    return value_of


def _rounded(name: str, value: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounds stochastically, since rounding to nearest would undo the updates that are below the type's spacing."""
    group_noise, place_noise = draw_noise(value.shape, derive_seed(seed, "export", name), value.device)
    round_to = stochastic_round_bf16 if dtype == torch.bfloat16 else _stochastic_round_fp16
    result = torch.empty(value.shape, dtype=dtype)

    def in_slices(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.reshape(len(group_noise), -1).split(_GROUPS_AT_ONCE)

    for piece, noise, rounded in zip(in_slices(value), in_slices(group_noise), in_slices(result), strict=True):
        rounded.copy_(round_to(piece.float(), noise ^ place_noise))
    if dtype == torch.float16 and not torch.stack(result.aminmax()).isfinite().all():
        raise UserError(f"{name} holds values that fp16 cannot. Choose another --dtype.")
    return result


def _stochastic_round_fp16(value: Tensor, noise: Tensor) -> Tensor:
    """Rounds fp32 values to one of their two fp16 neighbours. `noise` holds 16 random bits for each value."""
    nearest = value.half()
    error = value - nearest
    direction = torch.full_like(nearest, torch.inf).copysign(error.half())
    farther = nearest.nextafter(direction)
    spacing = farther.float() - nearest
    takes_farther = (noise & 0xFFFF) < 2**16 * error / spacing
    return torch.where(takes_farther, farther, nearest)


def _write_safetensors(
    folder: Path, model: PreTrainedModel, value_of: Values, unused: Mapping[str, LazyTensor]
) -> None:
    untied = dict(model.named_parameters()) | dict(model.named_buffers())
    files = published_files({name: tensor for name, tensor in model.state_dict().items() if name in untied})
    with progress_bar("Writing", len(files)) as advance:

        def shard(names: list[str]) -> dict[str, Tensor]:
            advance(1)
            return {name: value_of(name) for name in names}

        write_shards(folder, model, map(shard, files), len(files), unused)


def _write_torch_files(folder: Path, form: legacy_checkpoints.Format, model: PreTrainedModel, value_of: Values) -> None:
    meta = meta_copy(model)
    tensors = to_checkpoint_keys(meta, {name: value_of(name) for name in model.state_dict()})
    legacy_checkpoints.write(folder, form, meta, tensors)
    again = legacy_checkpoints.read(Files(folder), meta)
    for name, tensor in tensors.items():
        if name not in again or not torch.equal(again[name].read(), tensor):
            raise ShoestringError(f"The export reads back with another {name}, so it was not kept.")


def _difference(
    folder: Path,
    model: PreTrainedModel,
    value_of: Values,
    tokenizer: PreTrainedTokenizerBase,
    stop_tokens: list[int],
    trust_remote_code: bool,
) -> str | None:
    """Loads the export with plain transformers, and names the first thing that does not come back as written."""
    with loading("export", str(folder)), no_progress_bars():
        again = auto_class(model.config).from_pretrained(folder, trust_remote_code=trust_remote_code, use_kernels=False)
        tokenizer_again = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tensors = again.state_dict()
    names = list(model.state_dict())
    with progress_bar("Checking", len(names)) as advance:
        for name in names:
            if name not in tensors or not torch.equal(tensors[name], value_of(name).to(tensors[name].dtype)):
                return name
            advance(1)
    same = {
        # Some classes of tokenizer append a default token of their own, as they do for the base model.
        "vocabulary": tokenizer_again.get_vocab().items() >= tokenizer.get_vocab().items(),
        "chat template": tokenizer_again.chat_template == tokenizer.chat_template,
        "stop token": token_list(again.generation_config.eos_token_id) == stop_tokens,
    }
    return next((what for what, is_same in same.items() if not is_same), None)


def model_card(
    name: str,
    model: Any,
    tokenizer: Any,
    dtype: torch.dtype,
    training: TrainingMetadata | None,
    description: Description,
) -> str:
    """Returns the README.md of an export: the Hub's metadata, the facts of the training, and code that runs it."""
    task = "image-text-to-text" if auto_class(model.config) is AutoModelForImageTextToText else "text-generation"
    header = {**description.licence, "library_name": "transformers", "pipeline_tag": task, "tags": ["shoestring"]}
    is_chat = bool(tokenizer.chat_template)
    facts: dict[str, Any] = {
        "Architecture": f"{model.config.model_type}, {model.num_parameters():,} parameters",
        "Weights": str(dtype).removeprefix("torch."),
        "Prompts": "conversations, through the tokenizer's chat template" if is_chat else "text to continue",
        "Stop token ids": description.stop_tokens,
    }
    if training:
        data_kind = "conversations" if training.format == "chat" else "text"
        facts["Training"] = f"{training.step:,} steps on {data_kind}, with shoestring"
        if training.eval_loss is not None:
            perplexity = math.exp(min(training.eval_loss, 99))
            facts["Held-out loss"] = f"{training.eval_loss:.4f} (perplexity {perplexity:.2f})"
        if training.base_model:
            header |= {"base_model": training.base_model, "base_model_relation": "finetune"}
            facts["Base model"] = f"{training.base_model}, whose licence and limits apply"
            facts["Base revision"] = training.base_revision
    listing = "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact is not None)
    return f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# {name}

{listing}

```python
{_usage(name, model, is_chat)}
```
"""


def _usage(name: str, model: Any, is_chat: bool) -> str:
    lines = []
    package = type(model).__module__.rpartition(".")[0]
    if package.startswith("shoestring."):
        lines.append(f"import {package}  # teaches transformers this architecture")
    loader = auto_class(model.config).__name__
    trust = ", trust_remote_code=True" if has_own_code(model.config) else ""
    lines += [
        f"from transformers import {loader}, AutoTokenizer",
        "",
        f"model = {loader}.from_pretrained({name!r}{trust})",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})",
        *(_CHAT_PROMPT if is_chat else _TEXT_PROMPT),
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=100)[0]))",
    ]
    return "\n".join(lines)


def open_repository(name: str, public: bool) -> str:
    """Creates the Hub repository if need be, and returns its full name. It is private unless `public` is set."""
    with _hub_errors(UserError, f"Cannot push to {name}", "Check the name, and log in with: hf auth login"):
        full_name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = HfApi().model_info(full_name).private
    if not (is_private or public):
        raise UserError(f"{full_name} exists and is public. Add --public to publish the model there, or name another.")
    return full_name


def push(folder: Path, name: str, public: bool) -> str:
    """Uploads the folder, and returns the repository's address."""
    name = open_repository(name, public)
    api = HfApi()
    retry = f"The folder is whole. Try again with: {shlex.join(['hf', 'upload', name, os.fspath(folder)])}"
    with _hub_errors(ShoestringError, f"Could not push to {name}", retry):
        api.upload_folder(repo_id=name, folder_path=folder, delete_patterns=_REPLACED_FILES)
        if public and api.model_info(name).private:
            note(f"{name} was private already, and stays so until you change that in its settings.")
    return f"{api.endpoint}/{name}"


@contextmanager
def _hub_errors(kind: type[ShoestringError], what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client, its HTTP library and its storage each have their own errors.
        first_line = str(error).strip().partition("\n")[0]
        raise kind(f"{what}: {first_line.rstrip('.')}. {remedy}") from error
