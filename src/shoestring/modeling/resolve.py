"""Turns a model's name into everything about it but its weights: its config, its tokenizer and its structure.

A name is a Hub id, a folder, a run, a checkpoint of torch files or a size of H3. This is the only module of the core
that knows the research models in `models/` and the old formats in `contrib/`. The rest asks a `ModelSource`.
"""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from shoestring.config.settings import ModelConfig
from shoestring.contrib import legacy_checkpoints
from shoestring.errors import UserError
from shoestring.modeling import hub
from shoestring.modeling.build import auto_class, for_training, has_own_code, meta_model
from shoestring.modeling.hub import check_format, loading
from shoestring.modeling.layered import LayeredModel
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.probe import probe
from shoestring.modeling.quantized import check_quantization
from shoestring.modeling.structure import ModelStructure
from shoestring.modeling.tokenizer import open_tokenizer
from shoestring.models import chunked, chunked_training, h3_published
from shoestring.run_dir import MANIFEST, RunFolder


@dataclass(frozen=True)
class ModelSource:
    """A Hub id or a local path, with the config that the model will be built from."""

    name: str
    config: PreTrainedConfig
    settings: ModelConfig
    revision: str | None = None  # The Hub commit, so that every file comes from the same one.
    guide: "ModelSource | None" = None  # The large half of a new chunked model. `name` is then the small half's.
    home: str | None = None  # Where its tokenizer and generation settings are. H3's sizes and checkpoints have none.
    files: legacy_checkpoints.Files | None = None  # Those of a `split` or `layers` checkpoint.
    h3_file: str | None = None  # That of a checkpoint in H3's published layout.

    @property
    def context_tokens(self) -> int | None:
        """The longest row that the model was made for, where it has a limit."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def chunk_tokens(self) -> int | None:
        """The tokens in a chunk, for a chunked model."""
        return self.config.chunk_tokens if isinstance(self.config, chunked.ChunkedConfig) else None

    @property
    def has_other_layout(self) -> bool:
        """Whether its weights are in files that transformers cannot read."""
        return self.files is not None or self.h3_file is not None

    def read_other_layout(self, meta: PreTrainedModel) -> Mapping[str, Any]:
        """Returns the tensors of such files, under the names that transformers expects for `meta`."""
        if self.files:
            return legacy_checkpoints.read(self.files, meta)
        assert self.h3_file is not None
        if Path(self.name).exists():
            return h3_published.read(Path(self.h3_file))
        return h3_published.read(hub.fetch_required(self.name, self.revision, self.h3_file))

    def parts(self) -> list["ModelSource"]:
        """Returns the sources that are loaded one by one and then given to `join`. Most models are their only part."""
        if self.guide is None:
            return [self]
        return [self.guide, replace(self, config=self.config.small, guide=None)]

    def join(self, parts: list[PreTrainedModel]) -> PreTrainedModel:
        if self.guide is None:
            return parts[0]
        return chunked.ChunkedForCausalLM(for_training(self.config), *parts)

    def layered(
        self, model: PreTrainedModel, structure: ModelStructure, lazy_weights: LazyWeights | None = None
    ) -> LayeredModel:
        """Returns `model`, which was built from this source, in the form that the engine runs."""
        kind = chunked_training.ChunkedLayeredModel if self.chunk_tokens else LayeredModel
        return kind(model, structure, self.settings.router_loss, lazy_weights)


def find_model(name: str | None, settings: ModelConfig, guide_revision: str | None = None) -> ModelSource:
    """Reads the config of a model, joined with that of its guide if the settings name one."""
    source = _find_one(name, settings)
    if not settings.guide:
        is_checkpoint = Path(str(name), MANIFEST).is_file()
        return replace(source, config=chunked_training.apply_settings(source.config, settings, is_checkpoint))
    shared_settings = settings.model_dump(include={"from_scratch", "add_tokens", "trust_remote_code"})
    guide = _find_one(settings.guide, ModelConfig(**shared_settings, revision=guide_revision))
    config = chunked_training.join_configs(source.config, guide.config, settings)
    if load_tokenizer(source).get_vocab() != load_tokenizer(guide).get_vocab():
        raise UserError(f"{name} and {settings.guide} have different tokenizers. Name a --guide of the same family.")
    return replace(source, config=config, guide=guide)


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    """Returns the model's tokenizer, or the one that the settings name, with any tokens that they add."""
    settings = source.settings
    origin = source.home or h3_published.TOKENIZER
    if settings.tokenizer:
        origin = _folder_or_id(settings.tokenizer)
    revision = source.revision if origin == source.name else None
    with loading("tokenizer", origin, Exception):
        tokenizer = open_tokenizer(origin, revision, settings.trust_remote_code)
    # Given a folder with no tokenizer files, transformers returns one that knows only its special tokens.
    ordinary_tokens = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if not ordinary_tokens:
        raise UserError(f"{origin} has no tokenizer. Name one with --tokenizer.")
    tokenizer.add_tokens(list(settings.add_tokens))
    return tokenizer


def probe_model(source: ModelSource) -> ModelStructure:
    """Finds out how the model can be run, and refuses one that cannot be trained. It reads no weights."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        loading("model", source.name),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        with loading("model", source.name, Exception):  # A config that makes no model can fail in any way.
            meta = meta_model(source.config)
        if not isinstance(getattr(meta.get_output_embeddings(), "weight", None), Tensor):
            raise UserError(f"{source.name} has no single output layer that predicts tokens. Name a causal model.")
        if not source.chunk_tokens:
            return probe(source.name, source.config, meta, source.settings.router_loss)
        if source.guide:
            chunked_training.check_no_router_loss(meta, source.settings.router_loss)
        return chunked_training.probe(source.name, source.config, meta)


def _find_one(name: str | None, settings: ModelConfig) -> ModelSource:
    if not name:
        raise UserError("Name a model: a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    name = _folder_or_id(name, settings.checkpoint)
    check_format(name)
    files = legacy_checkpoints.open_checkpoint(Path(name))
    h3_file = h3_published.file_of(name)
    architecture = _folder_or_id(settings.architecture) if settings.architecture else None

    if not Path(name).exists() and h3_published.config_named(name):
        return _with_h3_config(ModelSource(name, None, settings), architecture)
    with loading("model", name, Exception):
        commit = hub.commit_of(name, settings.revision)
    if h3_file:
        return _with_h3_config(ModelSource(name, None, settings, commit, h3_file=h3_file), architecture)

    if files is None:
        home = name
    elif files.has("config.json"):
        home = str(files.folder)
    elif architecture:
        home = architecture
    else:
        raise UserError(f"{name} has no config. Name its base model, as in --architecture EleutherAI/gpt-j-6b.")
    config = _read_config(architecture, settings) if architecture else _read_config(home, settings, commit)
    return ModelSource(name, config, settings, commit, home=home, files=files)


def _folder_or_id(name: str, checkpoint: str = "auto") -> str:
    run = RunFolder(name)
    if run.exists:
        return str(run.weights_folder(checkpoint))
    if checkpoint == "best":
        raise UserError(f"--checkpoint {checkpoint} needs a run folder, and {name} is not one.")
    return str(run.path) if run.path.exists() else name


def _read_config(origin: str, settings: ModelConfig, commit: str | None = None) -> PreTrainedConfig:
    if not Path(origin).exists():
        h3_config = h3_published.config_named(origin)
        if h3_config:
            return h3_config
    with loading("model", origin, Exception):
        config = AutoConfig.from_pretrained(origin, revision=commit, trust_remote_code=settings.trust_remote_code)
        _untie_as_published(config, origin, commit)
        if commit and has_own_code(config):
            # The first build fetches the model's class, from the main branch unless told, and later ones reuse it.
            with torch.device("meta"):
                auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=True, code_revision=commit)
    _check_is_causal_lm(config, origin)
    check_quantization(config, origin, commit)
    return config


def _untie_as_published(config: PreTrainedConfig, origin: str, commit: str | None) -> None:
    """In transformers 4 a multimodal model's text config said whether its head is tied. In 5 the outer one does.

    An older config.json has no such outer key, and the default for it may be to tie, as Mistral 3's is.
    """
    is_tied = getattr(config, "tie_word_embeddings", False)
    if is_tied and getattr(config.get_text_config(), "tie_word_embeddings", None) is False:
        published_keys, _ = PreTrainedConfig.get_config_dict(origin, revision=commit)
        config.tie_word_embeddings = published_keys.get("tie_word_embeddings", False)


def _check_is_causal_lm(config: PreTrainedConfig, origin: str) -> None:
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not any(type(config) in mapping for mapping in mappings) and not hasattr(config, "auto_map"):
        raise UserError(f"{origin} is a {config.model_type} model, not a causal language model.")
    # transformers would build only the decoder of some, and the result would have lost its encoder.
    if config.is_encoder_decoder:
        raise UserError(f"{origin} is an encoder-decoder ({config.model_type}), not a causal language model.")


def _with_h3_config(source: ModelSource, architecture: str | None) -> ModelSource:
    """Completes the source of a size of H3 or of a published checkpoint. Neither has a config file or a tokenizer."""
    name = source.name
    settings = source.settings
    if not source.h3_file and not settings.from_scratch:
        raise UserError(f"{name} is only a size. Add --from-scratch, or name a checkpoint such as danfu09/H3-125M.")
    if architecture:
        config = _read_config(architecture, settings)
    elif Path(name).exists():
        config = h3_published.config_of(h3_published.read(Path(str(source.h3_file))), name)
    else:
        config = _read_config(name.lower().removeprefix(h3_published.HUB_OWNER), settings)

    if settings.tokenizer:
        tokenizer = load_tokenizer(source)
        config.bos_token_id = tokenizer.bos_token_id
        config.eos_token_id = tokenizer.eos_token_id
        if settings.from_scratch or h3_published.config_named(architecture or ""):
            config.vocab_size = 8 * math.ceil(len(tokenizer) / 8)  # The published models pad theirs in the same way.
    return replace(source, config=config)
