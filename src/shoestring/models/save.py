"""Writing the weights of a plain Hugging Face folder, a few tensors at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.errors import ShoestringError
from shoestring.models.deferring import LazyTensor
from shoestring.models.description import token_list
from shoestring.models.naming import meta_copy, to_checkpoint_keys

SHARD_BYTES = 2**30  # a shard may be copied once on its way to the disk
INDEX_FILE = "model.safetensors.index.json"


def set_eos_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    known = token_list(model.generation_config.eos_token_id)
    model.generation_config.eos_token_id = list(dict.fromkeys([*token_ids, *known]))


def published_files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names that go in each file. A block stays together, since its family may publish several tensors as one."""
    blocks = (dict(items) for _, items in groupby(tensors.items(), lambda item: _block_of(item[0])))
    return list(map(list, in_shards(blocks, SHARD_BYTES)))


def write_shards(
    folder: Path,
    model: PreTrainedModel,
    shards: Iterable[Mapping[str, Tensor]],
    count: int,
    unused: Mapping[str, LazyTensor],
) -> None:
    """Writes the next `count` shards under the names and in the shapes that the model's family is published in."""
    blank = meta_copy(model)
    published = (to_checkpoint_keys(blank, {name: tensor.cpu() for name, tensor in shard.items()}) for shard in shards)
    write_files(folder, published, count, unused, indexed=count > 1 or bool(unused))


def write_files(
    folder: Path,
    shards: Iterable[Mapping[str, Tensor]],
    count: int,
    unused: Mapping[str, LazyTensor] | None = None,
    indexed: bool = True,
) -> None:
    """Writes the next `count` shards, and after them the base model's `unused` tensors as they are.

    transformers has no place for those, but the config still declares them, and other programs look for them.
    """
    folder.mkdir(exist_ok=True)
    unused = unused or {}
    unused_files = _unused_files(unused)
    unused_shards = ({name: unused[name].read() for name in names} for names in unused_files)
    file_count = count + len(unused_files)
    index: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(chain(islice(shards, count), unused_shards), 1):
        file = f"model-{number:05d}-of-{file_count:05d}.safetensors" if indexed else "model.safetensors"
        save_file({name: tensor.cpu().contiguous() for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        index |= dict.fromkeys(shard, file)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if indexed:
        _write_index(folder, index, total_bytes)


def _unused_files(unused: Mapping[str, LazyTensor]) -> list[list[str]]:
    """The names that go in each file. A tensor whose size is not known beforehand is a small one of integers."""
    shapes = ({name: torch.empty(0) if stored.like is None else stored.like} for name, stored in unused.items())
    return [list(shard) for shard in in_shards(shapes, SHARD_BYTES) if shard]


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


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ShoestringError(f"{name} holds values that are not finite, so nothing was saved. Try a lower --lr.")


def _block_of(name: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", name)
