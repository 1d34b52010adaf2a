"""Making a model write text.

Showing replies as they are written: alone, in two columns on a terminal, or one after the other when piped.

A model that answers prompts in the format that it was trained in.

Where a model runs while it writes, and in which type.

Choosing the tokens of one reply.

Turning tokens into text one at a time.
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
from shoestring.config.settings import SamplingConfig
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

_MOST_HELD_TOKENS = 8  # past this, the bytes are not going to make a character


@dataclass(frozen=True)
class IncrementalDetokenizer:
    """A token may hold part of a character, and some decoders drop the space of a first token: both need context."""

    tokenizer: Any
    before: tuple[int, ...] = ()
    held: tuple[int, ...] = ()

    def add(self, token: int) -> tuple[str, "IncrementalDetokenizer"]:
        """The text that the token completes, and the state after it."""
        longer = IncrementalDetokenizer(self.tokenizer, self.before, (*self.held, token))
        text = longer.rest()
        if not text or (text.endswith("\ufffd") and len(longer.held) < _MOST_HELD_TOKENS):
            return "", longer
        return text, IncrementalDetokenizer(self.tokenizer, longer.held)

    def rest(self) -> str:
        return self._decode(self.before + self.held)[len(self._decode(self.before)) :]

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


_LETTER = "[0-9A-Za-z\u00c0-\u052f]"  # of the scripts that put spaces between words


class Reply(str):
    """The text that a model wrote."""

    limit: str | None = None  # what cut it short, if the model did not end it
    base: "Reply | None" = None  # the base model's, when comparing


class Sampler:
    """A reply as it is written. As `generate`'s logits processor it picks each token, and leaves no other choice.

    Words are banned by the text that a token would make, since a list of token ids misses their other spellings.
    """

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        prompt: Sequence[int],
        stop_tokens: Collection[int],
        sampling: SamplingConfig,
        generator: torch.Generator,
        show: Callable[[str], None],
    ) -> None:
        self._vocabulary, self._stop_tokens, self._sampling = vocabulary, stop_tokens, sampling
        self._generator, self._show = generator, show
        self._banned = _any_word(sampling.ban)
        self._spelling, self._text = IncrementalDetokenizer(tokenizer, tuple(prompt[-4:])), ""
        self.tokens = list(prompt)

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        scores = logits[:, : self._vocabulary].float().clone()  # rows past it are padding, and spell nothing
        if not scores.max().isfinite():
            raise ShoestringError("The model's scores are not finite. Try --compute fp32, or check its weights.")
        scores = RepetitionPenaltyLogitsProcessor(self._sampling.repetition_penalty)(ids, scores)
        while (token := self._draw(scores)) not in self._stop_tokens:
            piece, spelling = self._spelling.add(token)
            if not self._banned.search(self._text + (piece or spelling.rest())):
                self._spelling, self._text = spelling, self._text + piece
                self._show(piece)
                break
            scores[0, token] = -torch.inf
        self.tokens.append(token)
        choice = torch.full_like(logits, -torch.inf)
        choice[0, token] = 0
        return choice

    def finish(self, limit: str) -> Reply:
        self._show(rest := self._spelling.rest())
        reply = Reply(self._text + rest)
        reply.limit = None if self.tokens[-1] in self._stop_tokens else limit
        return reply

    def _draw(self, scores: Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature == 0:
            return int(scores.argmax())
        scores = (scores - scores.max()).double() / sampling.temperature
        if sampling.top_k:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        shares = TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0]
        # Only the few that are left go to the CPU, where the generator is.
        (kept,) = shares.nonzero(as_tuple=True)
        return int(kept[int(torch.multinomial(shares[kept].cpu(), 1, generator=self._generator))])


def _any_word(words: Sequence[str]) -> re.Pattern[str]:
    patterns = [
        f"(?<!{_LETTER})" * bool(re.match(_LETTER, word))
        + r"\s+".join(map(re.escape, word.split()))
        + f"(?!{_LETTER})" * bool(re.match(_LETTER, word[-1]))
        for word in filter(None, map(str.strip, words))
    ]
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)


_GPU_HEADROOM = 1.15  # over the weights, for the cache and the activations


@dataclass(frozen=True)
class InferencePlacement:
    device: str
    dtype: torch.dtype
    share: float  # of the device's budget

    def fits_beside(self, other: "InferencePlacement") -> bool:
        return self.device != other.device or self.share + other.share < 1


def choose_placement(source: ModelSource, config: Config) -> InferencePlacement:
    """Unless asked, no weight is rounded. Half precision is widened where a CPU would only emulate it."""
    if config.numbers.compute == "fp8":
        raise UserError("--compute fp8 is for training. Use bf16 here.")
    asked = DTYPES.get(config.numbers.compute)
    dtype = asked or source.config.dtype or torch.float32
    hardware, parameters = detect(config.placement), meta_model(source.config).num_parameters()
    weight_bytes, ram_bytes = parameters * dtype.itemsize, hardware.host_budget_bytes
    gpu_share = weight_bytes * _GPU_HEADROOM / max(1, hardware.gpu_budget_bytes)
    if gpu_share < 1 and (streams(source) or weight_bytes <= ram_bytes):
        return InferencePlacement("cuda", dtype, gpu_share)
    can_halve = dtype == torch.float32
    if weight_bytes > ram_bytes:
        remedy = " --compute bf16 would halve that." * can_halve
        raise UserError(f"{source.name} needs {size(weight_bytes)} of RAM, and {size(ram_bytes)} is free.{remedy}")
    if hardware.device == "cuda":
        remedy = " With --compute bf16 it would fit." * (can_halve and gpu_share < 2)
        note(f"{source.name} is too large for the GPU, so it runs on the CPU.{remedy}")
        hardware = detect(config.placement.model_copy(update={"device": "cpu"}))
    is_native = dtype == torch.bfloat16 and hardware.has_bf16
    if not (asked or is_native) and parameters * torch.float32.itemsize < ram_bytes / 2:
        dtype = torch.float32
    return InferencePlacement("cpu", dtype, parameters * dtype.itemsize / ram_bytes)


def load_for_inference(source: ModelSource, seat: InferencePlacement, vocabulary: int, seed: int) -> PreTrainedModel:
    """The blocks go to the device a tensor at a time, so a model for the GPU need not fit in RAM."""
    lazy_weights: LazyWeights = {}
    model = load_model(source, seat.dtype, vocabulary, seed, lazy_weights)
    with progress_bar("Loading", len(lazy_weights)) as advance:
        for name, read in lazy_weights.items():
            model.get_parameter(name).data = read().to(seat.device)
            advance(1)
    return model.to(seat.device).eval()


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

    def reply(self, prompt: str, show: Callable[[str], None] = lambda _: None) -> Reply:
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
