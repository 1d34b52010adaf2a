"""shoestring export: a model folder that can be handed to anyone, and pushed to the Hub when asked.

Uploading a model folder to the Hub, into a private repository unless a public one is asked for.

The model card of an export. It names no data and no local path, because it may be published.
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


def model_card(
    name: str,
    model: Any,
    tokenizer: Any,
    dtype: torch.dtype,
    training: TrainingMetadata | None,
    description: Description,
) -> str:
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
        facts["Training"] = (
            f"{training.step:,} steps on {'conversations' if training.format == 'chat' else 'text'}, with shoestring"
        )
        if training.eval_loss is not None:
            facts["Held-out loss"] = (
                f"{training.eval_loss:.4f} (perplexity {math.exp(min(training.eval_loss, 99)):.2f})"
            )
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


# Those of an older push would be loaded instead of the new ones, or beside them.
_REPLACED_FILES = ["model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*"]


def open_repository(name: str, public: bool) -> str:
    """Creates it if need be, and returns its full name."""
    with _hub_errors(UserError, f"Cannot push to {name}", "Check the name, and log in with: hf auth login"):
        full_name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = HfApi().model_info(full_name).private
    if not (is_private or public):
        raise UserError(f"{full_name} exists and is public. Add --public to publish the model there, or name another.")
    return full_name


def push(folder: Path, name: str, public: bool) -> str:
    """Returns the repository's address."""
    name, api = open_repository(name, public), HfApi()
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
    except Exception as error:  # the Hub's client, its HTTP library and its storage each have their own
        raise kind(f"{what}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. {remedy}") from error


_GROUPS_AT_ONCE = 2**14  # a million values, so that rounding's temporaries stay in the cache

Values = Callable[[str], Tensor]  # by a name in the model's state dict


@dataclass(frozen=True)
class Export:
    folder: Path
    url: str | None = None  # where it was pushed
    format: str = "hf"


def export_model(config: Config, folder: Name | None) -> Export:
    """Writes `model` to the new or empty `folder`."""
    if not (config.job.model and folder):
        raise UserError("Name the model and a new folder, as in: shoestring export runs/mine my-model")
    target = Path(folder).expanduser()
    _check_unused(target)
    source = find_model(config.job.model, config.model)
    tokenizer, repository, public = load_tokenizer(source), config.exporting.push, config.exporting.public
    if repository:
        open_repository(repository, public)  # a refusal should come before the work
    try:
        _write(target, source, tokenizer, config)
    except (OSError, SafetensorError) as error:
        raise ShoestringError(f"Could not write {target}: {getattr(error, 'strerror', None) or error}.") from error
    return Export(target, push(target, repository, public) if repository else None, config.exporting.format)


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
    model = load_model(source, stored if dtype == stored else torch.float32, vocabulary, config.job.seed, lazy_weights)
    narrower = None if dtype in (stored, torch.float32) else dtype
    value_of, training = _values(model, lazy_weights, narrower, config.job.seed), TrainingMetadata.of(source)
    if training and Path(training.base_model).is_absolute():  # a local path is nobody else's business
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
        _check_unused(target)


def _values(model: PreTrainedModel, lazy_weights: LazyWeights, narrower: torch.dtype | None, seed: int) -> Values:
    """Each is read and rounded when it is asked for and then let go, so the model need not fit in RAM."""
    tensors = model.state_dict(keep_vars=True)
    first_names = {weight: name for name, weight in model.named_parameters()}
    stay_wide = fp32_modules(model)

    def value_of(name: str) -> Tensor:
        if not isinstance(tensor := tensors[name], nn.Parameter):
            return tensor
        name = first_names[tensor]  # tied weights are rounded alike
        value = lazy_weights[name]() if name in lazy_weights else tensor.detach()
        return _rounded(name, value, narrower, seed) if narrower and stay_wide.isdisjoint(name.split(".")) else value

    return value_of


def _rounded(name: str, value: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Rounding to nearest would undo the many updates that are smaller than the type's spacing."""
    groups, places = draw_noise(value.shape, derive_seed(seed, "export", name), value.device)
    result, round_to = (
        torch.empty(value.shape, dtype=dtype),
        stochastic_round_bf16 if dtype == torch.bfloat16 else _to_fp16,
    )
    tables = (each.reshape(len(groups), -1).split(_GROUPS_AT_ONCE) for each in (value, groups, result))
    for piece, noise, rounded in zip(*tables, strict=True):
        rounded.copy_(round_to(piece.float(), noise ^ places))
    if dtype == torch.float16 and not torch.stack(result.aminmax()).isfinite().all():
        raise UserError(f"{name} holds values that fp16 cannot. Choose another --dtype.")
    return result


def _to_fp16(value: Tensor, noise: Tensor) -> Tensor:
    nearest = value.half()
    error = value - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.half()))
    return other.where((noise & 0xFFFF) < 2**16 * error / (other.float() - nearest), nearest)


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
    blank = meta_copy(model)
    tensors = to_checkpoint_keys(blank, {name: value_of(name) for name in model.state_dict()})
    legacy_checkpoints.write(folder, form, blank, tensors)
    again = legacy_checkpoints.read(Files(folder), blank)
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
    """The first thing that does not come back as it was written."""
    with loading("export", str(folder)), no_progress_bars():
        again = auto_class(model.config).from_pretrained(folder, trust_remote_code=trust_remote_code, use_kernels=False)
        tokenizer_again = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tensors, names = again.state_dict(), list(model.state_dict())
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
