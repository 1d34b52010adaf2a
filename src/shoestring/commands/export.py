"""shoestring export: a model folder that can be handed to anyone, and pushed to the Hub when asked."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from shoestring import atomic
from shoestring.config import Config, Name
from shoestring.config.outputs import Exporting
from shoestring.errors import ShoestringError, UserError
from shoestring.models import formats
from shoestring.models.build import load_model, skeleton
from shoestring.models.formats.files import Files
from shoestring.models.save import Training, write_description, write_weights
from shoestring.models.source import Source, find_model, load_tokenizer, loading, no_progress_bars
from shoestring.optim.formats import derive_seed, draw_noise, round_to_bf16
from shoestring.planning.plan import DTYPES
from shoestring.report.card import model_card
from shoestring.terminal import note, show

_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]  # an older push's would be loaded instead


@dataclass(frozen=True)
class Export:
    folder: Path
    url: str | None = None  # where it was pushed
    format: str = "hf"


def export(model: Name | None = None, folder: Name | None = None, **settings: Any) -> Export:
    """Writes `model` to the new or empty `folder`."""
    config = Config.load(model=model, **settings)
    if not folder:
        raise UserError("Name a folder to export to.")
    target = Path(folder).expanduser()
    _refuse_if_used(target)
    source = find_model(config.job.model, config.model)
    tokenizer = load_tokenizer(source)
    if config.exporting.push:
        _open_repository(config.exporting)  # a refusal should come before the work
    try:
        _write(target, source, tokenizer, config)
    except (OSError, SafetensorError) as error:
        raise ShoestringError(f"Could not write {target}: {getattr(error, 'strerror', None) or error}.") from error
    return Export(target, _push(target, config.exporting) if config.exporting.push else None, config.exporting.format)


def display(result: Export, _as_json: bool = False) -> None:
    if result.format == "hf":
        show(f"Model in {result.folder}. transformers loads it with the same weights, tokenizer and stop tokens.")
    else:
        show(f"Model in {result.folder}, in the {result.format} format. It reads back with the same weights.")
    if result.url:
        show(f"Pushed to {result.url}")


def _refuse_if_used(target: Path) -> None:
    if target.resolve() == Path.cwd():
        raise UserError("An export cannot replace the current folder. Name a new one.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something, and an export overwrites nothing. Name a new folder.")


def _write(target: Path, source: Source, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    stored = source.config.dtype or torch.float32
    dtype = DTYPES.get(config.exporting.dtype, stored)
    # Many tokenizers know a few tokens that their model lacks, and new rows would change its predictions.
    vocabulary = len(tokenizer) if config.model.add_tokens or config.model.tokenizer else 0
    model = load_model(source, stored if dtype == stored else torch.float32, vocabulary, config.job.seed)
    if dtype not in (stored, torch.float32):
        _round_weights(model, dtype, config.job.seed)
    training = Training.read(source.name)
    if training and Path(training.base_model).is_absolute():  # a local path is nobody else's business
        training = replace(training, base_model="")
    with atomic.new_folder(target.resolve()) as folder:
        write_description(folder, model, tokenizer, dtype, training)
        if config.exporting.format != "hf":
            _write_torch_files(folder, config.exporting.format, model)
        else:
            write_weights(folder, model, model.state_dict())
            card = model_card(config.exporting.push or target.resolve().name, model, tokenizer, dtype, training)
            (folder / "README.md").write_text(card, encoding="utf-8")
            for path in folder.glob("*.safetensors"):  # they are created readable by their owner alone
                shutil.copymode(folder / "README.md", path)
            if difference := _difference(folder, model, tokenizer, config.model.trust_remote_code):
                raise ShoestringError(f"transformers loads the export with another {difference}, so it was not kept.")
        _refuse_if_used(target)


def _write_torch_files(folder: Path, form: formats.Format, model: PreTrainedModel) -> None:
    blank = skeleton(model.config)
    tensors = revert_weight_conversion(blank, model.state_dict())
    formats.write(folder, form, blank, tensors)
    again = formats.read(Files(folder), blank)
    for name, tensor in tensors.items():
        if name not in again or not torch.equal(again[name][...], tensor):
            raise ShoestringError(f"The export reads back with another {name}, so it was not kept.")


def _round_weights(model: PreTrainedModel, dtype: torch.dtype, seed: int) -> None:
    """Rounding to nearest would undo the many updates that are smaller than the type's spacing."""
    for name, weight in model.named_parameters():
        if set(name.split(".")) & set(model._keep_in_fp32_modules_strict or ()):
            continue
        noise = torch.bitwise_xor(*draw_noise(weight.shape, derive_seed(seed, "export", name), weight.device))
        value, noise = weight.data.float(), noise.view(weight.shape)
        if dtype == torch.bfloat16:
            weight.data = round_to_bf16(value, noise).bfloat16()
            continue
        if not (nearest := value.half()).isfinite().all():
            raise UserError(f"{name} holds values that fp16 cannot. Choose another --dtype.")
        error = value - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.half()))
        weight.data = other.where((noise & 0xFFFF) < 2**16 * error / (other.float() - nearest), nearest)


def _difference(
    folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool
) -> str | None:
    """The first thing that does not come back as it was written."""
    with loading("export", str(folder)), no_progress_bars():
        again = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer_again = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tensors = again.state_dict()
    for name, tensor in model.state_dict().items():
        if name not in tensors or not torch.equal(tensors[name], tensor.to(tensors[name].dtype)):
            return name
    same = {
        "vocabulary": tokenizer_again.get_vocab() == tokenizer.get_vocab(),
        "chat template": tokenizer_again.chat_template == tokenizer.chat_template,
        "stop token": again.generation_config.eos_token_id == model.generation_config.eos_token_id,
    }
    return next((what for what, is_same in same.items() if not is_same), None)


def _open_repository(exporting: Exporting) -> str:
    """Creates it if need be, and returns its full name."""
    with _hub_errors(UserError, f"Cannot push to {exporting.push}", "Check the name, and log in with: hf auth login"):
        name = HfApi().create_repo(str(exporting.push), private=not exporting.public, exist_ok=True).repo_id
        is_private = HfApi().model_info(name).private
    if not (is_private or exporting.public):
        raise UserError(f"{name} exists and is public. Add --public to publish the model there, or name another.")
    return name


def _push(folder: Path, exporting: Exporting) -> str:
    name, api = _open_repository(exporting), HfApi()
    retry = f"The folder is whole. Try again with: {shlex.join(['hf', 'upload', name, os.fspath(folder)])}"
    with _hub_errors(ShoestringError, f"Could not push to {name}", retry):
        api.upload_folder(repo_id=name, folder_path=folder, delete_patterns=_WEIGHT_FILES)
        if exporting.public and api.model_info(name).private:
            note(f"{name} was private already, and stays so until you change that in its settings.")
    return f"{api.endpoint}/{name}"


@contextmanager
def _hub_errors(kind: type[ShoestringError], what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client, its HTTP library and its storage each have their own
        raise kind(f"{what}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. {remedy}") from error
