"""Finding a model and reading all of it but the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from shoestring.config.sections import ModelSettings
from shoestring.errors import UserError
from shoestring.models.chunked.config import as_asked, join
from shoestring.run_folder import MANIFEST, RunFolder


@dataclass(frozen=True)
class Source:
    """A Hub id or a folder, with the config that it will be built from."""

    name: str
    config: PreTrainedConfig
    settings: ModelSettings
    revision: str | None = None  # the Hub commit, so that every file comes from the same one
    guide: "Source | None" = None  # the large half of a new chunked model; `name` is then the small half's

    @property
    def context_tokens(self) -> int | None:
        """The longest row that the model was made for, where it has a limit."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None


def find_model(name: str | None, settings: ModelSettings) -> Source:
    source = _find_one(name, settings)
    if not settings.guide:
        return replace(source, config=as_asked(source.config, settings, Path(str(name), MANIFEST).is_file()))
    shared = settings.model_dump(include={"from_scratch", "add_tokens", "trust_remote_code"})
    guide = _find_one(settings.guide, ModelSettings(**shared))
    config = join(source.config, guide.config, settings)
    if load_tokenizer(source).get_vocab() != load_tokenizer(guide).get_vocab():
        raise UserError(f"{name} and {settings.guide} have different tokenizers. Name a --guide of the same family.")
    return replace(source, config=config, guide=guide)


def _find_one(name: str | None, settings: ModelSettings) -> Source:
    if not name:
        raise UserError("Name a model: a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    name = _folder_or_id(name, settings.checkpoint)
    origin = _folder_or_id(settings.architecture) if settings.architecture else name
    with loading("model", origin):
        config = AutoConfig.from_pretrained(origin, **_hub_options(settings, origin == name))
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "auto_map"):
        raise UserError(f"{origin} is a {config.model_type} model, not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{origin} is quantized. Tuning every parameter needs the original model: name that one.")
    if Path(name).exists():
        return Source(name, config, settings)
    with loading("model", name):
        return Source(
            name, config, settings, Path(cached_file(name, "config.json", revision=settings.revision)).parent.name
        )


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    settings = source.settings
    origin = _folder_or_id(settings.tokenizer) if settings.tokenizer else source.name
    with loading("tokenizer", origin):
        tokenizer = AutoTokenizer.from_pretrained(origin, **_hub_options(settings, origin == source.name))
    # Given a folder with no tokenizer files, transformers returns one that knows only its special tokens.
    if not tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys():
        raise UserError(f"{origin} has no tokenizer. Name one with --tokenizer.")
    tokenizer.add_tokens(list(settings.add_tokens))
    return tokenizer


def _hub_options(settings: ModelSettings, is_the_model: bool) -> dict[str, Any]:
    return {"revision": settings.revision if is_the_model else None, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def loading(what: str, origin: str) -> Iterator[None]:
    """Keep transformers' chatter off the terminal, and turn its failures into one line."""
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    if Path(origin).exists():  # a download keeps its bar
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the {what} {origin}: {_reason(error, what, origin)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


def _reason(error: Exception, what: str, origin: str) -> str:
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co, then run: hf auth login"
    if "trust_remote_code" in str(error):
        return "it needs Python code of its own. Add --trust-remote-code if you trust its authors."
    if what == "model" and not Path(origin).exists() and isinstance(error, OSError):
        return (
            "there is no such folder, and the Hub did not serve it. Check the name and the connection; "
            "for a private model run: hf auth login"
        )
    if what == "model" and Path(origin).is_dir() and not Path(origin, "config.json").exists():
        return "the folder has no config.json."
    hint = " Name another with --tokenizer." if what == "tokenizer" else ""
    return str(error).strip().splitlines()[0] + hint


def _folder_or_id(name: str, checkpoint: str = "last") -> str:
    run = RunFolder(name)
    if run.exists:
        return str(run.weights_folder(checkpoint))
    if checkpoint != "last":
        raise UserError(f"--checkpoint {checkpoint} needs a run folder, and {name} is not one.")
    return str(run.path) if run.path.exists() else name
