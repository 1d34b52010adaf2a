"""Finding a model and reading all of it but the weights."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from shoestring.config.settings import ModelConfig
from shoestring.contrib.legacy_checkpoints import ARCHIVE_ENDINGS, Files, format_of
from shoestring.errors import UserError
from shoestring.modeling import hub
from shoestring.modeling.build import auto_class, has_own_code
from shoestring.modeling.hub import check_format, loading
from shoestring.modeling.quantized import check_quantization
from shoestring.modeling.tokenizer import open_tokenizer
from shoestring.models.chunked.model import as_asked, join
from shoestring.models.h3 import model as h3
from shoestring.models.h3 import published
from shoestring.run_dir import MANIFEST, RunFolder


@dataclass(frozen=True)
class ModelSource:
    """A Hub id or a local path, with the config that it will be built from."""

    name: str
    config: PreTrainedConfig
    settings: ModelConfig
    revision: str | None = None  # the Hub commit, so that every file comes from the same one
    guide: "ModelSource | None" = None  # the large half of a new chunked model; `name` is then the small half's
    home: str | None = None  # where its tokenizer and generation settings are; H3's sizes and checkpoints have none
    files: Files | None = None  # of a `split` or `layers` checkpoint
    h3_file: str | None = None  # of a checkpoint in H3's published layout

    @property
    def context_tokens(self) -> int | None:
        """The longest row that the model was made for, where it has a limit."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


def find_model(name: str | None, settings: ModelConfig, guide_revision: str | None = None) -> ModelSource:
    source = _find_one(name, settings)
    if not settings.guide:
        return replace(source, config=as_asked(source.config, settings, Path(str(name), MANIFEST).is_file()))
    shared = settings.model_dump(include={"from_scratch", "add_tokens", "trust_remote_code"})
    guide = _find_one(settings.guide, ModelConfig(**shared, revision=guide_revision))
    config = join(source.config, guide.config, settings)
    if load_tokenizer(source).get_vocab() != load_tokenizer(guide).get_vocab():
        raise UserError(f"{name} and {settings.guide} have different tokenizers. Name a --guide of the same family.")
    return replace(source, config=config, guide=guide)


def _find_one(name: str | None, settings: ModelConfig) -> ModelSource:
    if not name:
        raise UserError("Name a model: a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    name = _folder_or_id(name, settings.checkpoint)
    check_format(name)
    files, h3_file, is_local = _torch_files(Path(name)), published.file_of(name), Path(name).exists()
    base = _folder_or_id(settings.architecture) if settings.architecture else None
    if not is_local and h3.named(name):
        return _find_h3(ModelSource(name, None, settings), base)
    with loading("model", name, Exception):
        commit = hub.commit_of(name, settings.revision)
    if h3_file:
        return _find_h3(ModelSource(name, None, settings, commit, h3_file=h3_file), base)
    home = str(files.folder) if files else name
    if files and not files.has("config.json"):
        if not base:
            raise UserError(f"{name} has no config. Name its base model, as in --architecture EleutherAI/gpt-j-6b.")
        home = base
    config = _read_config(base, settings) if base else _read_config(home, settings, commit)
    return ModelSource(name, config, settings, commit, home=home, files=files)


def _read_config(origin: str, settings: ModelConfig, commit: str | None = None) -> PreTrainedConfig:
    if not Path(origin).exists() and (config := h3.named(origin)):
        return config
    with loading("model", origin, Exception):
        config = AutoConfig.from_pretrained(origin, **_hub_options(settings, commit))
        _untie_as_published(config, origin, commit)
        if commit and has_own_code(config):
            # The first build fetches the model's class, from the main branch unless told, and later ones reuse it.
            with torch.device("meta"):
                auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=True, code_revision=commit)
    _refuse_other_kinds(config, origin)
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


def _refuse_other_kinds(config: PreTrainedConfig, origin: str) -> None:
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not any(type(config) in mapping for mapping in mappings) and not hasattr(config, "auto_map"):
        raise UserError(f"{origin} is a {config.model_type} model, not a causal language model.")
    # transformers would build only the decoder of some, and the result would have lost its encoder.
    if config.is_encoder_decoder:
        raise UserError(f"{origin} is an encoder-decoder ({config.model_type}), not a causal language model.")


def _find_h3(source: ModelSource, base: str | None) -> ModelSource:
    """A size of H3 or a published checkpoint. Neither has a config file or a tokenizer."""
    name, settings = source.name, source.settings
    if not (source.h3_file or settings.from_scratch):
        raise UserError(f"{name} is only a size. Add --from-scratch, or name a checkpoint such as danfu09/H3-125M.")
    if base or not Path(name).exists():
        config = _read_config(base or name.lower().removeprefix(published.HUB_OWNER), settings)
    else:
        config = published.config_of(published.read(Path(str(source.h3_file))), name)
    if settings.tokenizer:
        tokenizer = load_tokenizer(source)
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        if settings.from_scratch or h3.named(base or ""):
            config.vocab_size = -(-len(tokenizer) // 8) * 8
    return replace(source, config=config)


def _torch_files(path: Path) -> Files | None:
    """Those of a `split` or `layers` checkpoint, if `path` is one."""
    is_archive = path.is_file() and path.name.lower().endswith(ARCHIVE_ENDINGS)
    if not (is_archive or (path.is_dir() and not any(path.glob("model*.safetensors")))):
        return None
    with loading("model", str(path)):
        files = Files(path)
    if is_archive and not format_of(files):
        raise UserError(f"{path} holds no split or layers checkpoint. Unpack it, and name the model's folder.")
    return files if format_of(files) else None


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    settings = source.settings
    origin = _folder_or_id(settings.tokenizer) if settings.tokenizer else source.home or h3.TOKENIZER
    with loading("tokenizer", origin, Exception):
        tokenizer = open_tokenizer(origin, **_hub_options(settings, source.revision if origin == source.name else None))
    # Given a folder with no tokenizer files, transformers returns one that knows only its special tokens.
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise UserError(f"{origin} has no tokenizer. Name one with --tokenizer.")
    tokenizer.add_tokens(list(settings.add_tokens))
    return tokenizer


def _hub_options(settings: ModelConfig, commit: str | None) -> dict[str, Any]:
    return {"revision": commit, "trust_remote_code": settings.trust_remote_code}


def _folder_or_id(name: str, checkpoint: str = "auto") -> str:
    run = RunFolder(name)
    if run.exists:
        return str(run.weights_folder(checkpoint))
    if checkpoint == "best":
        raise UserError(f"--checkpoint {checkpoint} needs a run folder, and {name} is not one.")
    return str(run.path) if run.path.exists() else name
