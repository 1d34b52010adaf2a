"""shoestring export: a model folder that can be handed to anyone, and pushed to the Hub when asked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from shoestring import atomic
from shoestring.config import Config, Name
from shoestring.errors import ShoestringError, UserError
from shoestring.internals import fp32_modules
from shoestring.models import formats
from shoestring.models.build import auto_class
from shoestring.models.deferring import LazyTensor, LazyWeights
from shoestring.models.description import TrainingMetadata, describe, token_list
from shoestring.models.failures import loading, no_progress_bars
from shoestring.models.formats.files import Files
from shoestring.models.load import load_model, unused_tensors
from shoestring.models.naming import meta_copy, to_checkpoint_keys
from shoestring.models.pushing import open_repository, push
from shoestring.models.save import published_files, write_shards
from shoestring.models.source import ModelSource, find_model, load_tokenizer
from shoestring.optim.formats import derive_seed, draw_noise, stochastic_round_bf16
from shoestring.planning.plan import DTYPES
from shoestring.report.card import model_card
from shoestring.terminal import progress_bar, show

_GROUPS_AT_ONCE = 2**14  # a million values, so that rounding's temporaries stay in the cache

Values = Callable[[str], Tensor]  # by a name in the model's state dict


@dataclass(frozen=True)
class Export:
    folder: Path
    url: str | None = None  # where it was pushed
    format: str = "hf"


def export(model: Name | None = None, folder: Name | None = None, **settings: Any) -> Export:
    """Writes `model` to the new or empty `folder`."""
    config = Config.load(model=model, **settings)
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


def display(result: Export, _as_json: bool = False) -> None:
    if result.format == "hf":
        show(f"Model in {result.folder}. transformers loads its weights, tokenizer and stop tokens as written.")
    else:
        show(f"Model in {result.folder}, in the {result.format} format. Its weights read back as written.")
    if result.url:
        show(f"Pushed to {result.url}")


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


def _write_torch_files(folder: Path, form: formats.Format, model: PreTrainedModel, value_of: Values) -> None:
    blank = meta_copy(model)
    tensors = to_checkpoint_keys(blank, {name: value_of(name) for name in model.state_dict()})
    formats.write(folder, form, blank, tensors)
    again = formats.read(Files(folder), blank)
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
