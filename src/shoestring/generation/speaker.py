"""A model that answers prompts in the format that it was trained in."""

import gc
from collections.abc import Callable

import torch
from transformers import GenerationConfig, PreTrainedModel

from shoestring.config import Config
from shoestring.data import encode_chat, encode_text
from shoestring.data.chat import Template
from shoestring.data.records import BadRecord, Message, check_characters
from shoestring.data.tokens import Encoder
from shoestring.errors import UserError
from shoestring.generation.reply import Reply, Sampler
from shoestring.generation.seating import choose_placement, load_for_inference
from shoestring.models.description import TrainingMetadata
from shoestring.models.save import set_eos_tokens
from shoestring.models.source import ModelSource, find_model, load_tokenizer
from shoestring.terminal import note


class TextGenerator:
    def __init__(self, source: ModelSource, config: Config, prefers_chat: bool, is_chat: bool | None = None) -> None:
        """The weights load at the first reply, so that every mistake is found before the wait."""
        self._source, self._config, self._sampling = source, config, config.sampling
        self.tokenizer, self.training = load_tokenizer(source), TrainingMetadata.of(source)
        self.is_chat = self._chats(prefers_chat) if is_chat is None else is_chat
        if self._sampling.system and not self.is_chat:
            raise UserError(f"--system is for chats, and {source.name} continues text. Add --prompt-format chat.")
        self._vocabulary = max(self.tokenizer.get_vocab().values()) + 1
        self._generator = torch.Generator().manual_seed(config.job.seed)
        self.turns: list[Message] = []
        self.seat = choose_placement(source, config)
        self.swap_with: TextGenerator | None = None  # one that needs the same memory
        self._model: PreTrainedModel | None = None

    def reply(self, prompt: str, show: Callable[[str], None]) -> Reply:
        """Shows the text as it comes. In a chat, the prompt and the reply join `turns`."""
        turns, ids = self._fitted([*self.turns, {"role": "user", "content": prompt}])
        wanted_tokens, context_tokens = len(ids) + self._sampling.max_tokens, self._source.context_tokens
        most_tokens = min(wanted_tokens, context_tokens or wanted_tokens)
        model = self.load()
        stop_tokens = model.generation_config.eos_token_id
        draft = Sampler(self.tokenizer, self._vocabulary, ids, stop_tokens, self._sampling, self._generator, show)
        try:
            _write(model, draft, most_tokens)
        except torch.OutOfMemoryError:
            note("The GPU ran out of memory, so the CPU takes over.")
            _write(model.cpu(), draft, most_tokens)
        reply = draft.finish("--max-tokens" if most_tokens == wanted_tokens else "the end of the model's context")
        if self.is_chat:
            self.turns = [*turns, {"role": "assistant", "content": str(reply)}]
        return reply

    def load(self) -> PreTrainedModel:
        if self._model is not None:
            return self._model
        if self.swap_with:
            self.swap_with._model = None
            gc.collect()
        model = load_for_inference(self._source, self.seat, self._vocabulary, self._config.job.seed)
        set_eos_tokens(model, [self.tokenizer.eos_token_id, *self._end_of_turn()])
        # The sampling settings that a model comes with would apply on top of the user's.
        stop_tokens = model.generation_config.eos_token_id
        model.generation_config = GenerationConfig(eos_token_id=stop_tokens, pad_token_id=stop_tokens[0])
        self._model = model
        return model

    def _chats(self, prefers_chat: bool) -> bool:
        """A model that has a template can still chat after it was tuned on text alone."""
        if self._sampling.prompt_format != "auto":
            return self._sampling.prompt_format == "chat"
        if self.training and not prefers_chat:
            return self.training.format == "chat"
        return bool(self.tokenizer.chat_template)

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """The newest turns that leave room for a reply, and their tokens."""
        ids, context_tokens = self._encode(turns), self._source.context_tokens
        if not context_tokens:
            return turns, ids
        kept = turns
        while len(kept) > 1 and len(ids) + min(self._sampling.max_tokens, context_tokens // 4) > context_tokens:
            ids = self._encode(kept := kept[2:])
        if len(ids) >= context_tokens:
            raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {context_tokens:,}. Shorten it.")
        if len(kept) < len(turns):
            note(f"The model takes {context_tokens:,} tokens, so it no longer sees the start of the conversation.")
        return kept, ids

    def _encode(self, turns: list[Message]) -> list[int]:
        special_tokens, system = self._config.data.special_tokens, self._sampling.system
        try:
            check_characters(turns[-1]["content"] + (system or ""))
        except BadRecord:
            raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
        if not self.is_chat:
            return encode_text(self.tokenizer, turns[-1]["content"], special_tokens) or [self.tokenizer.eos_token_id]
        opening = [{"role": "system", "content": system}] if system else []
        return encode_chat(self.tokenizer, opening + turns, special_tokens)

    def _end_of_turn(self) -> list[int]:
        """Many published models leave their template's closing token out of their stop tokens."""
        if not self.is_chat:
            return []
        return Template(self.tokenizer, Encoder(self.tokenizer)).stop_token_ids


def find_generators(config: Config, prefers_chat: bool = False) -> dict[str, TextGenerator]:
    """The model, after its base if the two are to be compared."""
    tuned = TextGenerator(find_model(config.job.model, config.model), config, prefers_chat)
    if not (config.sampling.compare or config.sampling.base):
        return {"tuned": tuned}
    name, revision = config.sampling.base, None
    if not name and tuned.training:
        name, revision = tuned.training.base_model, tuned.training.base_revision
    if not name:
        raise UserError(f"{config.job.model} does not say which model it was tuned from. Name that one with --base.")
    kept = config.model.model_dump(include={"tokenizer", "trust_remote_code"})
    base = TextGenerator(
        find_model(name, type(config.model)(revision=revision, **kept)), config, prefers_chat, tuned.is_chat
    )
    base.tokenizer.chat_template = base.tokenizer.chat_template or tuned.tokenizer.chat_template
    if not base.seat.fits_beside(tuned.seat):
        note("The two models do not fit in memory together, so each is loaded for its turn.")
        base.swap_with, tuned.swap_with = tuned, base
    return {"base": base, "tuned": tuned}


def _write(model: PreTrainedModel, draft: Sampler, most_tokens: int) -> None:
    ids = torch.tensor([draft.tokens], device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), logits_processor=[draft], max_new_tokens=most_tokens - ids.shape[1]
    )
