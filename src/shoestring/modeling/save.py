"""Writing a plain Hugging Face folder: the weights, a few tensors at a time, and the files that describe them.

Those files are the base model's own, with only what training changed. Saving a loaded config or tokenizer would give
the form of the installed transformers, which other programs misread in silence. To transformers 4, for one, a
config saved by version 5 has no `rope_theta`.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, groupby, islice
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

import torch
from huggingface_hub import metadata_load
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from yaml import YAMLError

from shoestring.errors import ShoestringError
from shoestring.modeling import hub
from shoestring.modeling.hub import loading
from shoestring.modeling.lazy_load import LazyTensor, meta_copy, to_checkpoint_keys
from shoestring.modeling.quantized import QUANTIZATION_KEYS
from shoestring.modeling.resolve import ModelSource
from shoestring.modeling.tokenizer import (
    TOKENIZER_FILES,
    FileContents,
    add_config_keys,
    amend_tokenizer_files,
    read_json,
    write_json,
)
from shoestring.run_dir import TRAINING_FILE

SHARD_BYTES = 2**30  # A shard may be copied once on its way to the disk.
INDEX_FILE = "model.safetensors.index.json"

# Files are taken by name, because a model's folder may also hold weights that are now stale, and a user's own files.
_MODEL_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# A PDF must have one of the usual names, since "DRIVER_LICENSE.pdf" is more likely the user's than the model's.
_LICENCE_FILE = re.compile(
    r"""
    (
        ( (MODEL[-_ ])?LICEN[CS]ES? ([-_][A-Z0-9]+)* | [Ll]icen[cs]e | NOTICES? | Notice | COPYING (\.LESSER)?
        | ([A-Z]+_)*(USE|USAGE)_POLICY
        ) (\.md|\.txt|\.pdf)?
    |   ([\w.\ -]+[-_\ ])? LICEN[CS]ES? ([-_\ ]([\w\ -]|\.\d)+)? (\.md|\.txt)?
    )
    (\.guide)?
    """,
    re.VERBOSE,
)
_LICENCE_KEYS = ("license", "license_name", "license_link")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.\s*(?:import\s+)?(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class TrainingMetadata:
    """How a model was tuned, saved beside its weights."""

    base_model: str
    base_revision: str | None
    format: Literal["chat", "text"]  # what its training data looked like
    step: int
    eval_loss: float | None
    licence: dict[str, Any] = field(default_factory=dict)  # as the header of the base model's card gives it
    has_base_files: bool = False  # up to version 0.2.1, a folder held what transformers 5 made of them

    @classmethod
    def of(cls, source: ModelSource) -> Self | None:
        if source.home is None:
            return None
        path = hub.fetch_optional(source.name, source.revision, TRAINING_FILE)
        if not path:
            return None
        with loading("file", str(path), (ValueError, TypeError)):
            return cls(**json.loads(path.read_bytes()))


@dataclass(frozen=True)
class Description:
    """A model's files but its weights. They are held in memory, since their folder may be gone before a run ends."""

    files: FileContents
    licence: dict[str, Any]

    @property
    def stop_tokens(self) -> list[int]:
        return token_list(read_json(self.files, "generation_config.json").get("eos_token_id"))

    def write(self, folder: Path, training: TrainingMetadata | None) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if training:
            facts = asdict(training) | {"licence": self.licence, "has_base_files": True}
            (folder / TRAINING_FILE).write_text(json.dumps(facts, indent=2))


def describe(
    source: ModelSource, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype
) -> Description:
    """Returns the files for `model`, which was loaded from `source` and is to be saved in `dtype`."""
    training = TrainingMetadata.of(source)
    was_resaved = training is not None and not training.has_base_files
    with loading("files of", source.name):
        home = _Origin.of(source, source.home)
        files = home.read(_MODEL_FILES) | home.licence_files()
        files |= home.code_named_in(files)
        if source.guide:
            guide_licences = _Origin.of(source.guide, source.guide.home).licence_files()
            files |= {f"{name}.guide": content for name, content in guide_licences.items()}

        tokenizer_home = _Origin.of(source, tokenizer.name_or_path)
        files |= tokenizer_home.read([*TOKENIZER_FILES, *tokenizer.vocab_files_names.values()])
        files |= tokenizer_home.code_named_in(files)
        amend_tokenizer_files(files, tokenizer, bool(source.settings.add_tokens), was_resaved)

        files |= _config_files(source, model)
        _amend_config(files, source.config, model, dtype, was_resaved)
        _amend_stop_tokens(files, model)
        if source.settings.tokenizer:
            _amend_token_ids(files, tokenizer)
        for name in list(files):
            if name.endswith("config.json"):
                write_json(files, name, _without_local_paths(read_json(files, name)))
        return Description(files, training.licence if training else home.licence())


@dataclass(frozen=True)
class _Origin:
    """A folder or a Hub repository that files are taken from. A model that is only a size has none."""

    name: str | None
    commit: str | None

    @classmethod
    def of(cls, source: ModelSource, name: str | None) -> Self:
        return cls(name, source.revision if name == source.name else None)

    def read(self, patterns: Sequence[str]) -> FileContents:
        paths = self._paths(lambda file: any(fnmatchcase(file, pattern) for pattern in patterns))
        return {file: path.read_bytes() for file, path in paths.items()}

    def licence_files(self) -> FileContents:
        return {file: path.read_bytes() for file, path in self._paths(_LICENCE_FILE.fullmatch).items()}

    def code_named_in(self, files: FileContents) -> FileContents:
        """Returns the modules that the configs among `files` name, and those that they import. None is run."""
        references = []
        for name in files:
            if name.endswith("config.json"):
                references += _strings(read_json(files, name).get("auto_map"))
        modules = [reference.partition(".")[0] for reference in references]
        code: FileContents = {}
        while modules:
            module = modules.pop()
            if module.isidentifier() and f"{module}.py" not in code:
                found = self.read([f"{module}.py"])
                code |= found
                for content in found.values():
                    modules += [imported.decode() for imported in _RELATIVE_IMPORT.findall(content)]
        return code

    def licence(self) -> dict[str, Any]:
        """Returns the licence in its card's header. The rest of the card is about the base model, and is not kept."""
        header = None
        for path in self._paths(lambda file: file == "README.md").values():
            with suppress(ValueError, YAMLError):  # a README need not be a model card
                header = metadata_load(path)
        return {key: value for key, value in (header or {}).items() if key in _LICENCE_KEYS}

    def _paths(self, is_wanted: Callable[[str], object]) -> dict[str, Path]:
        if not self.name:
            return {}
        found = {}
        for file in filter(is_wanted, hub.list_files(self.name, self.commit)):
            path = hub.fetch_optional(self.name, self.commit, file)
            if path:
                found[file] = path
        return found


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [string for item in value for string in _strings(item)]
    return [value] if isinstance(value, str) else []


def _config_files(source: ModelSource, model: PreTrainedModel) -> FileContents:
    """Returns the config that the model was built from, with any code that it names."""
    # The settings of a run shape the research models, which only this package can load.
    if type(model.config).__module__.startswith("shoestring."):
        return {"config.json": _serialized(model.config)}
    name = source.config.name_or_path
    if Path(name).is_file():  # --architecture may name the file itself
        origin = _Origin(str(Path(name).parent), None)
        files = {"config.json": Path(name).read_bytes()}
    else:
        origin = _Origin.of(source, name)
        files = origin.read(["config.json"])
    if not files:
        raise OSError(f"the config.json of {name} is gone")
    return files | origin.code_named_in(files)


def _serialized(config: PreTrainedConfig) -> bytes:
    config = copy.deepcopy(config)
    for name in config.sub_configs:
        getattr(config, name).name_or_path = ""  # transformers leaves out only the outermost config's
    return config.to_json_string().encode()


def _amend_config(
    files: FileContents, base: PreTrainedConfig, model: PreTrainedModel, dtype: torch.dtype, was_resaved: bool
) -> None:
    config = read_json(files, "config.json")
    config["architectures"] = [type(model).__name__]
    _resize_vocabulary(config, base.to_dict(), model.config.to_dict())
    if was_resaved or not {"dtype", "torch_dtype"} & config.keys():
        config |= dict.fromkeys(("dtype", "torch_dtype"))
    for section in list(_sections(config)):
        for key in section.keys() & {"dtype", "torch_dtype"}:
            section[key] = str(dtype).removeprefix("torch.")
        for key in QUANTIZATION_KEYS:  # the weights were widened as they loaded
            section.pop(key, None)
        if was_resaved:
            add_config_keys(section)
    write_json(files, "config.json", config)


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config and those of its parts, such as a text model and a vision tower."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and ("model_type" in value or key in ("text_config", "vision_config")):
            yield from _sections(value)


def _resize_vocabulary(config: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """`before` and `after` are whole, as transformers holds them, while a published `config` may leave keys out."""
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            # Some image-text models publish their text model's keys at the top, or in both places.
            _resize_vocabulary(config.get(key) or config, before[key], value)
            if "vocab_size" in config and config["vocab_size"] == before[key].get("vocab_size"):
                config["vocab_size"] = value["vocab_size"]
        elif "vocab" in str(key) and value != before.get(key):
            config[key] = value


def _amend_token_ids(files: FileContents, tokenizer: PreTrainedTokenizerBase) -> None:
    """Suits the special ids to a tokenizer from elsewhere, in which the base model's may be ordinary tokens."""
    special = tokenizer.added_tokens_decoder.keys()
    for name in ("config.json", "generation_config.json"):
        settings = read_json(files, name)
        for key in ("bos_token_id", "eos_token_id"):
            token_ids = token_list(settings.get(key))
            kept = [token_id for token_id in token_ids if token_id in special]
            if kept != token_ids:
                # Some families refuse a config with no such id, so a tokenizer that has none lends its EOS.
                own_id = getattr(tokenizer, key)
                settings[key] = kept or (tokenizer.eos_token_id if own_id is None else own_id)
        write_json(files, name, settings)


def _amend_stop_tokens(files: FileContents, model: PreTrainedModel) -> None:
    if "generation_config.json" not in files:
        # `save_pretrained` would refuse sampling settings that many published models have.
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    settings = read_json(files, "generation_config.json")
    stop_tokens = token_list(model.generation_config.eos_token_id)
    if set(stop_tokens) == set(token_list(settings.get("eos_token_id"))):
        return
    settings["eos_token_id"] = stop_tokens
    if settings.get("_from_model_config"):  # which lets transformers 4 put config.json's settings in their place
        settings["_from_model_config"] = False
    write_json(files, "generation_config.json", settings)


def _without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Older releases of transformers recorded where a model was loaded from, which is nobody else's business."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            kept[key] = _without_local_paths(value)
            continue
        names_a_file = key.endswith(("name_or_path", "_file")) and isinstance(value, str)
        # A Windows path has an anchor if it starts at a root in either system's spelling.
        if not (names_a_file and PureWindowsPath(value).anchor):
            kept[key] = value
    return kept


def token_list(token_ids: int | Sequence[int] | None) -> list[int]:
    """A config gives its stop tokens as a list, as one id, or not at all."""
    if token_ids is None:
        return []
    return [token_ids] if isinstance(token_ids, int) else list(token_ids)


def set_eos_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    known = token_list(model.generation_config.eos_token_id)
    model.generation_config.eos_token_id = list(dict.fromkeys([*token_ids, *known]))


def published_files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Returns the names for each file. A block stays together, since its family may publish several tensors as one."""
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
    meta = meta_copy(model)
    published = (to_checkpoint_keys(meta, {name: tensor.cpu() for name, tensor in shard.items()}) for shard in shards)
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
    """Returns the names for each file. A tensor whose size is not known beforehand is a small one of integers."""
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
            shard = {}
            filled_bytes = 0
        shard |= group
        filled_bytes += group_bytes
    yield shard


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ShoestringError(f"{name} holds values that are not finite, so nothing was saved. Try a lower --lr.")


def _block_of(name: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", name)
