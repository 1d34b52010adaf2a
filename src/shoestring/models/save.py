"""Writing a plain Hugging Face folder, a few tensors at a time."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Literal, Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from shoestring.errors import ShoestringError
from shoestring.internals import save_own_code
from shoestring.models import hub
from shoestring.models.failures import loading
from shoestring.models.naming import as_published, blank_like
from shoestring.models.source import Source
from shoestring.run_folder import TRAINING_FILE

SHARD_BYTES = 2**30  # a shard may be copied once on its way to the disk
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Training:
    """How a model was tuned, saved beside its weights."""

    base_model: str
    base_revision: str | None
    format: Literal["chat", "text"]  # what a prompt should look like
    step: int
    eval_loss: float | None

    @classmethod
    def of(cls, source: Source) -> Self | None:
        if not (path := hub.fetch_optional(source.name, source.revision, TRAINING_FILE)):
            return None
        with loading("file", str(path), (ValueError, TypeError)):
            return cls(**json.loads(path.read_bytes()))


def teach_stop_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else known
    model.generation_config.eos_token_id = list(dict.fromkeys([*token_ids, *known]))


def write_description(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    training: Training | None,
) -> None:
    """Everything but the weights."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = config.get_text_config().dtype = dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        part.name_or_path = ""  # transformers leaves out only the outermost config's, and it may be a local path
    if model.is_remote_code():  # nothing could load the folder without it
        save_own_code(model, folder, config)
    config.save_pretrained(folder)
    # `save_pretrained` would refuse sampling settings that many published models have.
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    if training:
        (folder / TRAINING_FILE).write_text(json.dumps(asdict(training), indent=2))


def published_files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names that go in each file. A block stays together, since its family may publish several tensors as one."""
    blocks = (dict(items) for _, items in groupby(tensors.items(), lambda item: _block_of(item[0])))
    return list(map(list, in_shards(blocks, SHARD_BYTES)))


def write_shards(folder: Path, model: PreTrainedModel, shards: Iterable[Mapping[str, Tensor]], count: int) -> None:
    """Under the names and in the shapes that the model's family is published in."""
    blank = blank_like(model)
    published = (as_published(blank, {name: tensor.cpu() for name, tensor in shard.items()}) for shard in shards)
    write_files(folder, published, count, indexed=count > 1)


def write_files(folder: Path, shards: Iterable[Mapping[str, Tensor]], count: int, indexed: bool = True) -> None:
    """The next `count` shards."""
    folder.mkdir(exist_ok=True)
    index: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(islice(shards, count), 1):
        file = f"model-{number:05d}-of-{count:05d}.safetensors" if indexed else "model.safetensors"
        save_file({name: tensor.cpu().contiguous() for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(shard, file)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if indexed:
        _write_index(folder, index, total_bytes)


def _write_index(folder: Path, files: Mapping[str, str], total_bytes: int) -> None:
    (folder / INDEX_FILE).write_text(
        json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": files}, indent=2)
    )


def in_shards(groups: Iterable[Mapping[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Joins groups up to the size of a shard. No group is split."""
    shard: dict[str, Tensor] = {}
    filled_bytes = 0
    for group in groups:
        group_bytes = sum(tensor.nbytes for tensor in group.values())
        if shard and filled_bytes + group_bytes > shard_bytes:
            yield shard
            shard, filled_bytes = {}, 0
        shard |= group
        filled_bytes += group_bytes
    yield shard


def refuse_non_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ShoestringError(f"{name} holds values that are not finite, so nothing was saved. Try a lower --lr.")


def _block_of(name: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", name)
