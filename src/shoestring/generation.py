"""Making a model write text: where it runs, how a prompt becomes tokens, and how each token of the reply is chosen.

transformers' `generate` runs the model and keeps its KV cache, and our Sampler picks the tokens. display.py prints.
"""

import gc
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from shoestring.config import Config
from shoestring.config.settings import ModelConfig, SamplingConfig
from shoestring.data.chat_template import Template, encode_chat
from shoestring.data.records import BadRecord, Message, check_characters
from shoestring.data.text import Encoder, encode_text
from shoestring.errors import ShoestringError, UserError
from shoestring.modeling.build import meta_model
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.load import load_model, streams
from shoestring.modeling.resolve import ModelSource, find_model, load_tokenizer
from shoestring.modeling.save import TrainingMetadata, set_eos_tokens
from shoestring.planner.hardware import detect
from shoestring.planner.plan import DTYPES
from shoestring.terminal import note, progress_bar, size

_MOST_HELD_TOKENS = 8  # If this many tokens make no character, their bytes are not going to make one.
_DECODING_CONTEXT_TOKENS = 4  # A reply is decoded after this many of the prompt's tokens.
_LETTER = "[0-9A-Za-z\u00c0-\u052f]"  # These are the letters of the scripts that put spaces between words.
_GPU_HEADROOM = 1.15  # The KV cache and the activations need room beside the weights.


class Reply(str):
    """The text that a model wrote."""

    limit: str | None = None  # This names what cut the reply short, if the model did not end it.
    base: "Reply | None" = None  # This is the base model's reply, when the two are compared.


class TextGenerator:
    """A model that answers prompts in the format that it was trained in, and remembers the turns of a chat."""

    def __init__(self, source: ModelSource, config: Config, prefers_chat: bool, is_chat: bool | None = None) -> None:
        """The weights load at the first reply, so that every mistake is found before the wait."""
        self._source = source
        self._config = config
        self._sampling = config.sampling
        self.tokenizer = load_tokenizer(source)
        self.training = TrainingMetadata.of(source)
        self.is_chat = self._chats(prefers_chat) if is_chat is None else is_chat
        if self._sampling.system and not self.is_chat:
            raise UserError(f"--system is for chats, and {source.name} continues text. Add --prompt-format chat.")
        self._vocabulary = max(self.tokenizer.get_vocab().values()) + 1
        self._rng = torch.Generator().manual_seed(config.job.seed)
        self.turns: list[Message] = []
        self.placement = choose_placement(source, config)
        self.swap_with: TextGenerator | None = None  # That generator must unload its model before this one loads.
        self._model: PreTrainedModel | None = None

    def reply(self, prompt: str, show: Callable[[str], None] = lambda _: None) -> Reply:
        """Writes a reply, and passes its pieces to `show` as they come. In a chat, both join `turns`."""
        turns, ids = self._fit_to_context([*self.turns, {"role": "user", "content": prompt}])
        wanted_tokens = len(ids) + self._sampling.max_tokens
        most_tokens = min(wanted_tokens, self._source.context_tokens or wanted_tokens)
        model = self.load()
        stop_tokens = model.generation_config.eos_token_id
        sampler = Sampler(self.tokenizer, self._vocabulary, ids, stop_tokens, self._sampling, self._rng, show)
        try:
            _run_model(model, sampler, most_tokens)
        except torch.OutOfMemoryError:
            note("The GPU ran out of memory, so the CPU takes over.")
            _run_model(model.cpu(), sampler, most_tokens)
        reply = sampler.finish("--max-tokens" if most_tokens == wanted_tokens else "the end of the model's context")
        if self.is_chat:
            self.turns = [*turns, {"role": "assistant", "content": str(reply)}]
        return reply

    def reset(self) -> None:
        """Forgets the conversation and reseeds the sampling, so that the next reply is that of a new generator."""
        self.turns = []
        self._rng.manual_seed(self._config.job.seed)

    def check_prompts(self, prompts: Sequence[str]) -> None:
        """Refuses any prompt that could not be answered, without loading the model."""
        for index, prompt in enumerate(prompts):
            try:
                self._fit_to_context([{"role": "user", "content": prompt}])
            except UserError as error:
                if len(prompts) == 1:
                    raise
                raise UserError(f"At index {index} of the prompts: {error}") from None

    def load(self) -> PreTrainedModel:
        """Returns the model, and loads it if it is not in memory."""
        if self._model is not None:
            return self._model
        if self.swap_with:
            self.swap_with._model = None
            gc.collect()
        model = load_for_inference(self._source, self.placement, self._vocabulary, self._config.job.seed)
        set_eos_tokens(model, [self.tokenizer.eos_token_id, *self._end_of_turn()])
        # The sampling settings that a model comes with would apply on top of the user's.
        stop_tokens = model.generation_config.eos_token_id
        model.generation_config = GenerationConfig(eos_token_id=stop_tokens, pad_token_id=stop_tokens[0])
        self._model = model
        return model

    def _chats(self, prefers_chat: bool) -> bool:
        """Says whether prompts go through the chat template. A model tuned on text alone may still have one."""
        if self._sampling.prompt_format != "auto":
            return self._sampling.prompt_format == "chat"
        if self.training and not prefers_chat:
            return self.training.format == "chat"
        return bool(self.tokenizer.chat_template)

    def _fit_to_context(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Returns the newest turns that leave room for a reply, and their tokens."""
        ids = self._encode(turns)
        context_tokens = self._source.context_tokens
        if not context_tokens:
            return turns, ids
        reply_tokens = min(self._sampling.max_tokens, context_tokens // 4)
        kept = turns
        while len(kept) > 1 and len(ids) + reply_tokens > context_tokens:
            kept = kept[2:]  # The oldest prompt goes together with its reply.
            ids = self._encode(kept)
        if len(ids) >= context_tokens:
            raise UserError(f"The prompt has {len(ids):,} tokens, and the model takes {context_tokens:,}. Shorten it.")
        if len(kept) < len(turns):
            note(f"The model takes {context_tokens:,} tokens, so it no longer sees the start of the conversation.")
        return kept, ids

    def _encode(self, turns: list[Message]) -> list[int]:
        special_tokens = self._config.data.special_tokens
        system = self._sampling.system
        try:
            check_characters(turns[-1]["content"] + (system or ""))
        except BadRecord:
            raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.") from None
        if not self.is_chat:
            ids = encode_text(self.tokenizer, turns[-1]["content"], special_tokens)
            return ids or [self.tokenizer.eos_token_id]  # The model needs at least one token to continue.
        opening = [{"role": "system", "content": system}] if system else []
        return encode_chat(self.tokenizer, opening + turns, special_tokens)

    def _end_of_turn(self) -> list[int]:
        """Returns the template's closing tokens, which many published models leave out of their stop tokens."""
        if not self.is_chat:
            return []
        return Template(self.tokenizer, Encoder(self.tokenizer)).stop_token_ids


def find_generators(config: Config, prefers_chat: bool = False) -> dict[str, TextGenerator]:
    """Returns the model's generator under "tuned", after its base model's under "base" if the two are compared."""
    tuned = TextGenerator(find_model(config.job.model, config.model), config, prefers_chat)
    if config.sampling.base:
        name = config.sampling.base
        revision = None
    elif not config.sampling.compare:
        return {"tuned": tuned}
    elif tuned.training and tuned.training.base_model:
        name = tuned.training.base_model
        revision = tuned.training.base_revision
    else:
        raise UserError(f"{config.job.model} does not say which model it was tuned from. Name that one with --base.")

    shared_settings = config.model.model_dump(include={"tokenizer", "trust_remote_code"})
    base_source = find_model(name, ModelConfig(revision=revision, **shared_settings))
    base = TextGenerator(base_source, config, prefers_chat, tuned.is_chat)
    if not base.tokenizer.chat_template:
        base.tokenizer.chat_template = tuned.tokenizer.chat_template
    if not base.placement.fits_beside(tuned.placement):
        note("The two models do not fit in memory together, so each is loaded for its turn.")
        base.swap_with = tuned
        tuned.swap_with = base
    return {"base": base, "tuned": tuned}


@dataclass(frozen=True)
class InferencePlacement:
    """Where a model runs while it writes, and in which type."""

    device: str
    dtype: torch.dtype
    memory_share: float  # The model takes this share of the device's budget.

    def fits_beside(self, other: "InferencePlacement") -> bool:
        return self.device != other.device or self.memory_share + other.memory_share < 1


def choose_placement(source: ModelSource, config: Config) -> InferencePlacement:
    """Picks the GPU if the model fits there, and otherwise the CPU. No weight is rounded unless the user asks."""
    if config.numbers.compute == "fp8":
        raise UserError("--compute fp8 is for training. Use bf16 here.")
    asked_dtype = DTYPES.get(config.numbers.compute)
    dtype = asked_dtype or source.config.dtype or torch.float32
    hardware = detect(config.placement)
    parameters = meta_model(source.config).num_parameters()
    weight_bytes = parameters * dtype.itemsize
    ram_bytes = hardware.host_budget_bytes

    gpu_share = weight_bytes * _GPU_HEADROOM / max(1, hardware.gpu_budget_bytes)
    if gpu_share < 1 and (streams(source) or weight_bytes <= ram_bytes):
        return InferencePlacement("cuda", dtype, gpu_share)

    can_halve = dtype == torch.float32
    if weight_bytes > ram_bytes:
        remedy = " --compute bf16 would halve that." if can_halve else ""
        raise UserError(f"{source.name} needs {size(weight_bytes)} of RAM, and {size(ram_bytes)} is free.{remedy}")
    if hardware.device == "cuda":
        remedy = " With --compute bf16 it would fit." if can_halve and gpu_share < 2 else ""
        note(f"{source.name} is too large for the GPU, so it runs on the CPU.{remedy}")
        hardware = detect(config.placement.model_copy(update={"device": "cpu"}))

    # A CPU that only emulates half precision is faster in fp32, which rounds nothing either.
    is_native = dtype == torch.bfloat16 and hardware.has_bf16
    has_room_for_fp32 = parameters * torch.float32.itemsize < ram_bytes / 2
    if asked_dtype is None and not is_native and has_room_for_fp32:
        dtype = torch.float32
    return InferencePlacement("cpu", dtype, parameters * dtype.itemsize / ram_bytes)


def load_for_inference(
    source: ModelSource, placement: InferencePlacement, vocabulary: int, seed: int
) -> PreTrainedModel:
    """Loads the blocks onto the device a tensor at a time, so that a model for the GPU need not fit in RAM."""
    lazy_weights: LazyWeights = {}
    model = load_model(source, placement.dtype, vocabulary, seed, lazy_weights)
    with progress_bar("Loading", len(lazy_weights)) as advance:
        for name, read in lazy_weights.items():
            model.get_parameter(name).data = read().to(placement.device)
            advance(1)
    return model.to(placement.device).eval()


class Sampler:
    """Chooses the tokens of one reply. As `generate`'s logits processor, it leaves only its own choice possible.

    Words are banned by the text that a token would make, since a list of token ids misses their other spellings.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        sampling: SamplingConfig,
        rng: torch.Generator,
        show: Callable[[str], None],
    ) -> None:
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._sampling = sampling
        self._rng = rng
        self._show = show
        self._banned = _any_word(sampling.ban)
        self._detokenizer = IncrementalDetokenizer(tokenizer, tuple(prompt[-_DECODING_CONTEXT_TOKENS:]))
        self._text = ""
        self.tokens = list(prompt)

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Takes the ids so far, [1, length], and logits, [1, vocabulary]. Returns logits that allow a single token."""
        scores = logits[:, : self._vocabulary].float().clone()  # The head's further rows are padding.
        if not scores.max().isfinite():
            raise ShoestringError("The model's scores are not finite. Try --compute fp32, or check its weights.")
        scores = RepetitionPenaltyLogitsProcessor(self._sampling.repetition_penalty)(ids, scores)
        token = self._draw(scores)
        while not self._accept(token):
            scores[0, token] = -torch.inf
            token = self._draw(scores)
        self.tokens.append(token)
        choice = torch.full_like(logits, -torch.inf)
        choice[0, token] = 0
        return choice

    def finish(self, limit: str) -> Reply:
        """Returns the reply. `limit` names what cut it short, in case its last token is not a stop token."""
        rest = self._detokenizer.rest()
        self._show(rest)
        reply = Reply(self._text + rest)
        reply.limit = None if self.tokens[-1] in self._stop_tokens else limit
        return reply

    def _accept(self, token: int) -> bool:
        """Adds the token's text to the reply and returns True, unless that would complete a banned word."""
        if token in self._stop_tokens:
            return True
        piece, detokenizer = self._detokenizer.add(token)
        if self._banned.search(self._text + (piece or detokenizer.rest())):
            return False
        self._detokenizer = detokenizer
        self._text += piece
        self._show(piece)
        return True

    def _draw(self, scores: Tensor) -> int:
        """Draws a token from scores of shape [1, vocabulary]."""
        sampling = self._sampling
        if sampling.temperature == 0:
            return int(scores.argmax())
        scores = (scores - scores.max()).double() / sampling.temperature
        if sampling.top_k:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        probabilities = TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0]
        # Only the few candidates that are left go to the CPU, where the random generator is.
        (candidates,) = probabilities.nonzero(as_tuple=True)
        drawn = torch.multinomial(probabilities[candidates].cpu(), 1, generator=self._rng)
        return int(candidates[int(drawn)])


@dataclass(frozen=True)
class IncrementalDetokenizer:
    """Turns tokens into text one at a time.

    A token may hold part of a character, and some decoders drop the space of a first token, so tokens are decoded
    after those before them. The DecodeStream of `tokenizers` would not do: it raises an error on a stray byte, and it
    cannot take back a token that turns out to be banned.
    """

    tokenizer: Any
    before: tuple[int, ...] = ()  # The text of these tokens has been given out.
    held: tuple[int, ...] = ()  # These do not make a whole character yet.

    def add(self, token: int) -> tuple[str, "IncrementalDetokenizer"]:
        """Returns the text that the token completes, and the state after it."""
        longer = IncrementalDetokenizer(self.tokenizer, self.before, (*self.held, token))
        text = longer.rest()
        ends_inside_character = text.endswith("\ufffd") and len(longer.held) < _MOST_HELD_TOKENS
        if not text or ends_inside_character:
            return "", longer
        return text, IncrementalDetokenizer(self.tokenizer, longer.held)

    def rest(self) -> str:
        """Returns the text of the held tokens, whether or not it is whole."""
        given_out = self._decode(self.before)
        return self._decode(self.before + self.held)[len(given_out) :]

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def _run_model(model: PreTrainedModel, sampler: Sampler, most_tokens: int) -> None:
    """Continues the sampler's tokens until it picks a stop token or holds `most_tokens`."""
    ids = torch.tensor([sampler.tokens], device=model.device)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), logits_processor=[sampler], max_new_tokens=most_tokens - ids.shape[1]
    )


def _any_word(phrases: Sequence[str]) -> re.Pattern[str]:
    """Returns a pattern that finds any of the phrases as whole words, in any letter case and with any white space."""
    patterns = []
    for phrase in phrases:
        words = phrase.split()
        if not words:
            continue
        pattern = r"\s+".join(re.escape(word) for word in words)
        if re.match(_LETTER, words[0][0]):
            pattern = f"(?<!{_LETTER}){pattern}"
        if re.match(_LETTER, words[-1][-1]):
            pattern = f"{pattern}(?!{_LETTER})"
        patterns.append(pattern)
    never_matches = "(?!)"
    return re.compile("|".join(patterns) or never_matches, re.IGNORECASE)
