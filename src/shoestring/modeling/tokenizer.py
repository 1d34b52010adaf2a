"""Opening a model's tokenizer as it was published, and saving it with only what training changed.

A model learned its tokens from `tokenizer.json`, and transformers 4, llama.cpp and Ollama follow that file. For a
named class, such as GPT2Tokenizer, transformers 5 takes only the vocabulary from it and builds the other steps itself.
Where the two differ, the file counts here, and the saved tokenizer names the plain class, which follows the file.

The results of shoestring 0.2.1 and before hold what transformers 5 saved, and not their base model's own files. The
last two functions add the keys that transformers 4 and the converters look for in those.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from shoestring.modeling import hub

FileContents = dict[str, bytes]  # by each file's path within a model's folder

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)
TEMPLATE_FOLDER = "additional_chat_templates"

_PLAIN_CLASS = "PreTrainedTokenizerFast"  # transformers 4 and 5 both know it by this name
_PLAIN_CLASS_IN_5 = "TokenizersBackend"
_MODEL_OPTIONS = ("byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
# In transformers 4 these classes take `add_bos_token` and `add_eos_token` from the settings, whatever tokenizer.json
# says, and so do the converters. Version 5 and the plain class go by the file alone.
_CLASSES_WITH_END_SETTINGS = (
    "LlamaTokenizer",
    "CodeLlamaTokenizer",
    "GemmaTokenizer",
    "GPTNeoXTokenizer",
    "CohereTokenizer",
)

# Other families with rotary parameters for each kind of layer are unknown to version 4, and version 5 would take the
# old keys for those of every layer.
_GEMMA_3 = ("gemma3_text", "gemma3n_text")
_BY_KIND_OF_LAYER = (*_GEMMA_3, "olmo3")


def open_tokenizer(origin: str, revision: str | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Returns a tokenizer that gives the tokens which the model was trained on."""
    tokenizer = AutoTokenizer.from_pretrained(origin, revision=revision, trust_remote_code=trust_remote_code)
    path = hub.fetch_optional(origin, revision, "tokenizer.json") if _may_be_rebuilt(tokenizer) else None
    if path:
        published = Tokenizer.from_file(str(path))
        if _encoding_steps(published) != _encoding_steps(tokenizer.backend_tokenizer):
            defaults = _class_defaults(tokenizer, published)
            tokenizer = PreTrainedTokenizerFast.from_pretrained(origin, revision=revision, **defaults)
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        _follow_end_settings(tokenizer, _published_json(origin, revision, "tokenizer_config.json"))
    if not tokenizer.chat_template:
        # Some image-text models keep their template only in a file that their processor reads.
        tokenizer.chat_template = _published_json(origin, revision, "chat_template.json").get("chat_template")
    return tokenizer


def _published_json(origin: str, revision: str | None, file: str) -> dict[str, Any]:
    path = hub.fetch_optional(origin, revision, file)
    return json.loads(path.read_bytes()) if path else {}


def _follow_end_settings(tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any]) -> None:
    """Makes the tokenizer add BOS and EOS as its settings ask. DeepSeek's ask for a BOS that its file does not add."""
    if not _has_end_settings(settings):
        return
    adds_bos, adds_eos = _adds_ends(tokenizer.backend_tokenizer)
    wants_bos = bool(settings.get("add_bos_token", adds_bos))
    wants_eos = bool(settings.get("add_eos_token", adds_eos))
    if (wants_bos, wants_eos) != (adds_bos, adds_eos):
        # Setting these rebuilds the post-processor.
        tokenizer.add_bos_token = wants_bos
        tokenizer.add_eos_token = wants_eos


def _has_end_settings(settings: dict[str, Any]) -> bool:
    class_name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    return class_name in _CLASSES_WITH_END_SETTINGS and ("add_bos_token" in settings or "add_eos_token" in settings)


def _adds_ends(core: Tokenizer) -> tuple[bool, bool]:
    """Returns whether a special token is put before a text, and whether one is put after it."""
    is_added = core.encode("a").special_tokens_mask
    return is_added[:1] == [1], is_added[-1:] == [1]


def _may_be_rebuilt(tokenizer: PreTrainedTokenizerBase) -> bool:
    """A class that comes with the model is as its authors meant it."""
    is_named_class = type(tokenizer).__module__.startswith("transformers.models.")
    return is_named_class and isinstance(tokenizer, PreTrainedTokenizerFast)


def _encoding_steps(core: Tokenizer) -> list[Any]:
    """Returns what decides the tokens of a text, apart from the vocabulary."""
    steps: list[Any] = []
    for part in (core.normalizer, core.pre_tokenizer):
        if part is not None:
            steps += _flattened(json.loads(part.__getstate__()))
    options = {name: getattr(core.model, name, None) or None for name in _MODEL_OPTIONS}
    return [*steps, options]


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [{key: value for key, value in step.items() if key != "trim_offsets"}]
    inner = step.get("normalizers") or step.get("pretokenizers") or []
    return [each for part in inner for each in _flattened(part)]


def _class_defaults(tokenizer: PreTrainedTokenizerBase, core: Tokenizer) -> dict[str, Any]:
    """Returns what a named class supplies where the files are silent, and the plain class must be told."""
    special = {
        role: token
        for role, token in tokenizer.special_tokens_map.items()
        if role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and core.token_to_id(token) is not None
    }
    return special | {"model_input_names": tokenizer.model_input_names, "padding_side": tokenizer.padding_side}


def amend_tokenizer_files(
    files: FileContents, tokenizer: PreTrainedTokenizerBase, has_new_tokens: bool, was_resaved: bool
) -> None:
    """Makes the published `files` describe `tokenizer`. A file that needs no change keeps its bytes.

    `was_resaved` says that they are not the base model's own, but what transformers 5 made of those.
    """
    settings = read_json(files, "tokenizer_config.json")
    if "tokenizer.json" not in files:
        files["tokenizer.json"] = tokenizer.backend_tokenizer.to_str().encode()
    elif _has_end_settings(settings) and isinstance(tokenizer, PreTrainedTokenizerFast):
        _amend_post_processor(files, tokenizer.backend_tokenizer)
    if has_new_tokens:
        _add_tokens(files, settings, tokenizer)
    if was_resaved:
        add_tokenizer_keys(settings, tokenizer)
    names_plain_class = settings.get("tokenizer_class") in (_PLAIN_CLASS, _PLAIN_CLASS_IN_5)
    if type(tokenizer) is PreTrainedTokenizerFast and (was_resaved or not names_plain_class):
        settings["tokenizer_class"] = _PLAIN_CLASS
        for key, value in _class_defaults(tokenizer, tokenizer.backend_tokenizer).items():
            settings.setdefault(key, value)
    template = tokenizer.chat_template
    if isinstance(template, str) and (was_resaved or template != tokenizer.init_kwargs.get("chat_template")):
        _replace_template(files, settings, template)
    elif isinstance(template, dict) and "chat_template.jinja" in files:  # the others each have a file in a subfolder
        for name in template.keys() - {"default"}:
            files[f"{TEMPLATE_FOLDER}/{Path(name).name}.jinja"] = template[name].encode()
    write_json(files, "tokenizer_config.json", settings)


def _amend_post_processor(files: FileContents, core: Tokenizer) -> None:
    """Makes tokenizer.json add the BOS and EOS that training used, for the programs that go by that file alone."""
    published = Tokenizer.from_buffer(files["tokenizer.json"])
    if _adds_ends(published) != _adds_ends(core):
        definition = read_json(files, "tokenizer.json")
        definition["post_processor"] = json.loads(core.post_processor.__getstate__())
        write_json(files, "tokenizer.json", definition)


def _add_tokens(files: FileContents, settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> None:
    """Lists them in each place where some program looks for added tokens."""
    added = {token_id: token.__getstate__() for token_id, token in sorted(tokenizer.added_tokens_decoder.items())}
    definition = read_json(files, "tokenizer.json")
    published = {token["id"]: token for token in definition["added_tokens"]}
    definition["added_tokens"] = [
        published.get(token_id, {"id": token_id, **token}) for token_id, token in added.items()
    ]
    write_json(files, "tokenizer.json", definition)
    settings["added_tokens_decoder"] = {str(token_id): token for token_id, token in added.items()}
    # Converters that read a SentencePiece model take the tokens beyond it from this file.
    beyond = {token["content"]: token_id for token_id, token in added.items() if token_id >= tokenizer.vocab_size}
    write_json(files, "added_tokens.json", read_json(files, "added_tokens.json") | beyond)
    files.pop("tekken.json", None)  # it has no place for them, and some programs would prefer it


def _replace_template(files: FileContents, settings: dict[str, Any], template: str) -> None:
    """transformers prefers the template's own file, Ollama reads the settings, and a processor has its own copy."""
    settings["chat_template"] = template
    files["chat_template.jinja"] = template.encode()
    for name in ("chat_template.json", "processor_config.json"):
        content = read_json(files, name)
        if "chat_template" in content:
            write_json(files, name, content | {"chat_template": template})


def read_json(files: FileContents, name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def write_json(files: FileContents, name: str, content: dict[str, Any]) -> None:
    if content != read_json(files, name):
        files[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def add_config_keys(config: dict[str, Any]) -> None:
    """Adds the keys of transformers 4 to the config of a whole model, or of one of its parts."""
    family = config.get("model_type", "")
    if "num_local_experts" in config and family.startswith("qwen"):
        config["num_experts"] = config["num_local_experts"]

    rope = dict(config.get("rope_parameters") or {})
    if family in _GEMMA_3 and rope.get("sliding_attention"):
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if family in _BY_KIND_OF_LAYER:
        rope = dict(rope.get("full_attention") or rope)
    if "rope_theta" not in rope:
        return
    is_neox = family.startswith("gpt_neox")
    config["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["rotary_pct" if is_neox else "partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if family == "phi3" and "long_factor" in rope:  # version 4 refuses any further key
        config["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    elif rope and rope != {"rope_type": "default"}:
        config["rope_scaling"] = rope


def add_tokenizer_keys(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> None:
    """Adds the keys of transformers 4 to the settings of tokenizer_config.json."""
    # Version 5 saves a list under a key where version 4 expects tokens by name, and fails on anything else.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    named = settings.pop("model_specific_special_tokens", None)
    if named:
        settings["extra_special_tokens"] = named
    # Version 4 rebuilds the start of a text from this setting, whose default depends on the class.
    with_special = tokenizer("a")["input_ids"]
    without_special = tokenizer("a", add_special_tokens=False)["input_ids"]
    settings.setdefault("add_bos_token", with_special[:1] != without_special[:1])
