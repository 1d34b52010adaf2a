"""Recognises a record's schema from its keys: which hold the prompt and the reply, and which judge the reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from shoestring.data.records import BadRecord, plain_key, snake_case

# Each pattern matches whole keys, as `plain_key` or `snake_case` spells them.
CHAT = "messages|(conversation|chat|dialogue|dialog)s?"
SPEAKER = "role|from|speaker|sender|author"
SAID = "content|value|text|message|body"
BOOKKEEPING = r"(\w+_)?(id|idx|index)|#|no\.?|nr\.?|split|unnamed:_0|"
_PROMPT = "(instruction|prompt|question|input|query|problem|user|human|q)s?"
_REPLY = "(output|completion|answer|response|target|reply|solution|assistant|a|ideal)s?"
_CONTEXT = "(input|context|passage)s?"
_TEXT = "(text|content|document|body)s?"
_SYSTEM = "system(_prompt|_message)?s?"
_TOOLS = "tools|functions"
_LABEL = "(label|category|class|intent|sentiment)s?(_(text|name|id))?"
_DERIVED_TEXT = "summary|translation"
_OPTION = "b|(option|choice)(s|_?[b2])"  # A quiz's answer means nothing without its options.
COLUMN_NAME = re.compile(f"{_PROMPT}|{_REPLY}|{_TEXT}|{_LABEL}|{_DERIVED_TEXT}")

_ANSWER = "(response|output|answer|completion|reply|text|message|conversation)s?"
_CHOSEN = f"({_ANSWER}_)?(chosen|preferred|accepted)(_{_ANSWER})?|(good|better|winning)_{_ANSWER}|response_j"
_REJECTED = (
    f"({_ANSWER}_)?(rejected|reject|non_preferred|dispreferred)(_{_ANSWER})?|(bad|worse|losing)_{_ANSWER}|response_k"
)

# The word before "reasoning" tells whether it is the reply's own, or a switch or someone's remark about the reply.
_THOUGHT = "(cot|reasoning|think|thinking|thought|rationale)s?(_(content|trace|process|trajectory|steps|chain))?"
_ABOUT_A_REPLY = (
    "(is|has|use|enable|include|requires?|needs?|num|n|max)_"
    r"|(\w+_)?(review|judge|critic|annotat|rater|rating|grad|eval|scor|editor|label|feedback|user|my_)"
)
_REASONING = rf"(?!{_ABOUT_A_REPLY})(\w+_)?{_THOUGHT}"
_AUTHOR = "complex|long|short|chain_of|step_by_step|inner|internal|model|assistant|ai|teacher|answer|response|generated"
OWN_REASONING = rf"(({_AUTHOR}|(deepseek|gemini|gpt|claude|qwen|r1)\w*)_)?{_THOUGHT}"

# These columns stand beside a reply and judge it.
_GOOD_IF_TRUE = (
    "label|kto_tag|feedback|thumbs(_up)?|train|learn"
    "|(is_|was_)?(correct|correctness|good|approved|accepted|chosen|preferred|desirable|helpful|liked)"
)
_BAD_IF_TRUE = "(is_|was_)?(bad|wrong|incorrect|rejected|unhelpful|disliked)|thumbs_down"
_GRADE = "((user|human|judge|quality|overall|average|answer|response|reply)_)?(rating|score|reward|vote|star)s?"
_OPINION = f"feedback|thumbs|{_GRADE}"
_WEIGHT = "loss|(loss_)?weight"
_STATUS = "labels|status|verdict|quality"  # These usually hold something else, so only a word for "bad" counts.
VERDICT = f"{_GOOD_IF_TRUE}|{_BAD_IF_TRUE}|{_GRADE}|{_WEIGHT}|{_STATUS}"

_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_TRUTH_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False, "-1.0": False}
_GOOD_WORDS = {"good", "correct", "accepted", "approved", "chosen", "desirable", "up", "thumbs_up", "👍"}
_BAD_WORDS = {"bad", "incorrect", "wrong", "rejected", "undesirable", "down", "thumbs_down", "👎"}
# Under "label" these could be a text's class, so they count only in a column of opinions.
_GOOD_OPINIONS = {"positive", "like", "liked", "upvote", "helpful", "neutral", "unrated"}
_BAD_OPINIONS = {"negative", "dislike", "disliked", "downvote", "unhelpful", "not_helpful", "poor"}


@dataclass(frozen=True)
class RecordSchema:
    """Which keys of a record hold what.

    | kind | columns |
    | text | The document |
    | chat | A list of turns |
    | named | One column from --columns, which holds either of those |
    | exchange | The parts of the prompt, then the reply |
    | preference | The parts of the prompt, if there is one, then the chosen reply |
    | turn | A speaker and what they said |
    """

    kind: Literal["text", "chat", "named", "exchange", "preference", "turn"]
    columns: tuple[str, ...]
    is_named: bool = False  # This is set if --columns gave them.
    is_labelled_text: bool = False  # The reply is a label of a text that could also be a document.
    rejected: str | None = None  # This is the reply that a preference pair ranks lower.
    prompts: tuple[str, ...] = ()  # Beside a chat, these may repeat its prompt or go on from it.
    replies: tuple[str, ...] = ()  # Beside a chat, these may repeat its reply or answer its last prompt.
    reasoning: str | None = None
    verdicts: tuple[str, ...] = ()  # These may say that the reply is a bad one.
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    unused: tuple[str, ...] = ()
    description: str = ""

    @property
    def has_prompt_and_reply(self) -> bool:
        return self.kind in ("exchange", "preference")


@lru_cache(maxsize=256)
def find_schema(keys: tuple[str, ...], wanted: tuple[str, ...]) -> RecordSchema | None:
    """Returns the schema of records with these keys, or None if none or several fit. `wanted` is --columns."""
    schema = _named_schema(keys, wanted)
    if schema is None:
        is_preference = key_like(keys, _CHOSEN) and key_like(keys, _REJECTED)
        schema = _preference_schema(keys) if is_preference else _usual_schema(keys)
    if schema is not None and schema.kind not in ("text", "turn"):
        schema = _with_other_columns(schema, keys)
    if schema is None:
        return None
    schema = replace(schema, unused=_unused_columns(schema, keys))
    return replace(schema, description=_description(schema))


def no_schema(keys: Sequence[str], wanted: Sequence[str]) -> BadRecord:
    """Returns the error for keys that `find_schema` could make nothing of."""
    names = listing([key for key in keys if key.strip()], 30) or "none"
    if wanted:
        return BadRecord(f"--columns asks for {listing(wanted, 30)}, but the columns are: {names}.")
    return BadRecord(
        f"cannot tell what to learn from the columns: {names}. Name them with --columns PROMPT REPLY or --columns TEXT."
    )


def read_verdict(column: str, value: Any, reads_numbers: bool) -> Literal["good", "bad", "unclear"]:
    """Returns what a value under a VERDICT key says of its reply. A reply that was not judged counts as good."""
    written = str(value)[:40].strip()
    word = snake_case(written)
    if word in ("", "none", "null", "nan"):
        return "good"
    is_opinion = is_like(column, _OPINION)
    if word in _BAD_WORDS or (is_opinion and word in _BAD_OPINIONS):
        return "bad"
    if word in _GOOD_WORDS or (is_opinion and word in _GOOD_OPINIONS):
        return "good"

    is_true = _TRUTH_WORDS.get(word)
    # On a scale that is not known, 1 may be the worst grade and 0 may mean "unrated".
    if is_true is None and reads_numbers and not is_like(column, f"{_GRADE}|{_STATUS}"):
        is_true = _TRUTH_NUMBERS.get(written)
    if is_true is None:
        return "good" if is_like(column, f"{_WEIGHT}|{_STATUS}") else "unclear"
    is_bad = is_true if is_like(column, _BAD_IF_TRUE) else not is_true
    return "bad" if is_bad else "good"


@lru_cache(maxsize=4096)
def is_like(key: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, spelling) for spelling in (plain_key(key), snake_case(key)))


def keys_like(keys: Sequence[str], pattern: str) -> list[str]:
    return [key for key in keys if is_like(key, pattern)]


def key_like(keys: Sequence[str], pattern: str) -> str | None:
    return next(iter(keys_like(keys, pattern)), None)


def listing(names: Sequence[str], most: int) -> str:
    """Returns the first `most` names for a message, each shortened to one line."""
    shown = ", ".join(" ".join(name[:60].split()) for name in names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def _named_schema(keys: Sequence[str], wanted: Sequence[str]) -> RecordSchema | None:
    plain_keys = [plain_key(key) for key in keys]
    if not wanted or any(plain_keys.count(plain_key(name)) != 1 for name in wanted):
        return None
    *parts, last = [keys[plain_keys.index(plain_key(name))] for name in wanted]
    reasoning = key_like(parts[1:], _REASONING)
    prompts = [part for part in parts if part != reasoning]
    columns = (*prompts, last)
    rejected = key_like([key for key in keys if key not in columns], _REJECTED)
    if rejected and is_like(last, _CHOSEN):
        return RecordSchema("preference", columns, is_named=True, rejected=rejected, reasoning=reasoning)
    return RecordSchema("exchange" if prompts else "named", columns, is_named=True, reasoning=reasoning)


def _preference_schema(keys: Sequence[str]) -> RecordSchema | None:
    chosen = keys_like(keys, "chosen") or keys_like(keys, _CHOSEN)
    rejected = keys_like(keys, "rejected") or keys_like(keys, _REJECTED)
    chats = keys_like(keys, CHAT)
    if len(chosen) != 1 or len(rejected) != 1 or len(chats) > 1:
        return None
    prompts = chats or _prompt_columns(keys)
    if prompts is None:
        return None
    if not prompts:
        prompts = keys_like(keys, f"{_CONTEXT}|{_TEXT}")
    return RecordSchema("preference", (*prompts, *chosen), rejected=rejected[0])


def _usual_schema(keys: Sequence[str]) -> RecordSchema | None:
    chats = keys_like(keys, CHAT)
    prompts = _prompt_columns(keys)
    replies = keys_like(keys, _REPLY)
    if len(chats) == 1:
        replies = replies or keys_like(keys, _CHOSEN)
        return RecordSchema("chat", (chats[0],), prompts=tuple(keys_like(keys, _PROMPT)), replies=tuple(replies))

    is_quiz = bool(key_like(keys, _OPTION))
    if prompts and len(replies) == 1 and not is_quiz:
        return RecordSchema("exchange", (*prompts, replies[0]))

    labels = keys_like(keys, _LABEL)
    if prompts and not replies:
        labelled = _labelled_schema(keys, prompts, labels or keys_like(keys, _CHOSEN))
        return labelled or _turn_schema(keys, "message")

    texts = keys_like(keys, "texts?") or keys_like(keys, _TEXT)
    has_other_meaning = prompts != [] or replies or chats or key_like(keys, f"{_CHOSEN}|{_REJECTED}")
    if len(texts) != 1 or has_other_meaning:
        return _turn_schema(keys, "message")
    if not labels:
        derived = _labelled_schema(keys, texts, keys_like(keys, _DERIVED_TEXT))
        return derived or RecordSchema("text", (texts[0],))
    if key_like(keys, "role|speaker|sender"):
        return _turn_schema(keys, SAID)
    labelled = _labelled_schema(keys, texts, labels)
    return replace(labelled, is_labelled_text=True) if labelled else None


def _turn_schema(keys: Sequence[str], said_pattern: str) -> RecordSchema | None:
    speaker = key_like(keys, SPEAKER)
    said = key_like(keys, said_pattern)
    return RecordSchema("turn", (speaker, said)) if speaker and said else None


def _prompt_columns(keys: Sequence[str]) -> list[str] | None:
    """Returns the prompt's column, then those of its context, or None if several columns could be the prompt."""
    prompts = keys_like(keys, _PROMPT)
    contexts = keys_like(keys, _CONTEXT)
    leading = [key for key in prompts if key not in contexts] or prompts
    if len(leading) > 1:
        return None
    if not leading:
        return []
    return leading + [key for key in contexts if key not in leading]


def _labelled_schema(keys: Sequence[str], prompts: Sequence[str], labels: Sequence[str]) -> RecordSchema | None:
    """Returns the schema of a text whose reply is its label.

    With any further column, the label could as well be a note about a document, or judge something else than the text.
    """
    others = [key for key in keys if key not in (*prompts, *labels)]
    if others != keys_like(others, f"{BOOKKEEPING}|{_SYSTEM}|{_REASONING}"):
        return None
    # A label may be given twice, as a number and in words.
    in_words = keys_like(labels, r"\w+_(text|name)")
    without_ids = [label for label in labels if not is_like(label, r"\w+_id")]
    labels = in_words or without_ids or labels
    return RecordSchema("exchange", (*prompts, labels[0])) if len(labels) == 1 else None


def _with_other_columns(schema: RecordSchema, keys: Sequence[str]) -> RecordSchema | None:
    """Adds the columns that belong to a conversation without being its prompt or reply."""
    others = [key for key in keys if key not in (*schema.columns, schema.rejected, schema.reasoning)]
    if not schema.is_named:
        reasonings = keys_like(others, _REASONING)
        if len(reasonings) > 1:
            return None
        schema = replace(schema, reasoning=key_like(others, _REASONING))
    if schema.kind != "preference":
        schema = replace(schema, rejected=key_like(others, _REJECTED))
        # Where a label is the reply, another one only spells it differently.
        if not is_like(schema.columns[-1], _LABEL):
            verdicts = [key for key in keys_like(others, VERDICT) if key != schema.rejected]
            if schema.is_named:  # A status may be that of an order, so there must be a way to pass over it.
                verdicts = [key for key in verdicts if not is_like(key, _STATUS)]
            schema = replace(schema, verdicts=tuple(verdicts))
    if schema.has_prompt_and_reply:
        schema = replace(schema, history=key_like(others, "history"))
    return replace(schema, system=key_like(others, _SYSTEM), tools=key_like(others, _TOOLS))


def _unused_columns(schema: RecordSchema, keys: Sequence[str]) -> tuple[str, ...]:
    used = {*schema.columns, schema.reasoning, schema.system, schema.tools, schema.history}
    if len(schema.replies) == 1:
        used.add(schema.replies[0])
    if schema.kind != "named":  # One named column may hold documents, which nothing judges.
        used.update(schema.verdicts, [schema.rejected])
    return tuple(key for key in keys if key.strip() and key not in used)


def _description(schema: RecordSchema) -> str:
    """Says for the summary how records of this schema are read."""
    *prompts, last = schema.columns
    reply = f"{schema.reasoning} (as reasoning) + {last}" if schema.reasoning else last
    exchange = f"{' + '.join(prompts)} → user, {reply} → assistant"
    if schema.kind == "preference":
        how = f"preference pairs: {exchange}" if prompts else f"preference pairs: read from {reply}"
    elif schema.kind == "exchange":
        how = f"Alpaca: {exchange}" if plain_key(prompts[0]) == "instruction" else exchange
    else:
        first = schema.columns[0]
        how = f"read from ShareGPT {first}" if plain_key(first) == "conversations" else f"read from {first}"
        if len(schema.replies) == 1:
            how += f", with {schema.replies[0]} as the reply to a last prompt"
        if schema.reasoning:
            how += f", with {schema.reasoning} as the last reply's reasoning"

    if schema.kind != "named":
        if schema.rejected:
            how += f", and {schema.rejected} is not learned"
        if schema.verdicts:
            in_words = " in words" if schema.is_named else ""
            how += f", unless marked as bad{in_words} by {listing(schema.verdicts, 6)}"
    if schema.unused:
        how += f"; not used: {listing(schema.unused, 6)}"
    return how
