"""Recognising a record's layout from its keys."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from shoestring.data.records import BadRecord

# Each pattern matches whole keys, as `plain_key` spells them.
_CHAT = "messages|(conversation|chat|dialogue|dialog)s?"
_PROMPT = "(instruction|prompt|question|input|query|problem|user|human|q)s?"
_REPLY = "(output|completion|answer|response|target|reply|solution|assistant|a|ideal)s?"
_CONTEXT = "(input|context|passage)s?"
_TEXT = "(text|content|document|body)s?"
_SYSTEM = "system(_prompt|_message)?s?"
_TOOLS = "tools|functions"
_REASONING = (
    r"(?!(is|has|use|enable)_)(\w+_)?(cot|reasoning|think|thinking|thought|rationale)s?"
    "(_(content|trace|process|trajectory|steps|chain))?"
)
_LABEL = "(label|category|class|intent|sentiment)s?(_(text|name|id))?"
_DERIVED_TEXT = "summary|translation"
_BOOKKEEPING = r"(\w+_)?(id|idx|index)|#|no\.?|nr\.?|split|unnamed:_0|"
_ANSWER = "(response|output|answer|completion|reply|text|message|conversation)s?"
_CHOSEN = f"({_ANSWER}_)?(chosen|preferred|accepted)(_{_ANSWER})?|response_j"
_REJECTED = f"({_ANSWER}_)?(rejected|reject|non_preferred|dispreferred)(_{_ANSWER})?|response_k"
REPLY_LABEL = "label|kto_tag"  # Beside a prompt and a reply, this says whether the reply is a good one.
_VERDICT = (
    f"{REPLY_LABEL}|(is_)?(correct|good|approved|accepted|chosen|preferred|desirable|helpful)"
    "|rating|feedback|thumbs|vote|train|loss|(loss_)?weight"
)
_OPTION = "b|(option|choice)(s|_?[b2])"  # A quiz's answer means nothing without its options.
SPEAKER = "role|from|speaker|sender|author"
SAID = "content|value|text|message|body"
PROMPT_OR_REPLY = re.compile(f"{_PROMPT}|{_REPLY}")


@dataclass(frozen=True)
class LeftOut:
    """Stands in the place of something that is readable, but must not be learned. It is counted under `event`."""

    event: str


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
    is_named: bool = False  # Whether --columns gave them.
    rejected: str | None = None  # The reply that a preference pair ranks lower.
    reply: str | None = None  # The answer to a chat that ends with a prompt.
    reasoning: str | None = None
    verdicts: tuple[str, ...] = ()  # Columns that may say that the reply is a bad one.
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    description: str = ""


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """Spells "System Prompt", "system-prompt" and "system_prompt" alike."""
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


def keys_like(keys: Sequence[str], pattern: str) -> list[str]:
    return [key for key in keys if re.fullmatch(pattern, plain_key(key))]


def key_like(keys: Sequence[str], pattern: str) -> str | None:
    return next(iter(keys_like(keys, pattern)), None)


@lru_cache(maxsize=256)
def find_layout(keys: tuple[str, ...], wanted: tuple[str, ...]) -> RecordSchema | None:
    """The layout of records with these keys, or None where there is none or more than one."""
    layout = _named_layout(keys, wanted)
    if not layout:
        is_preference = key_like(keys, _CHOSEN) and key_like(keys, _REJECTED)
        layout = _preference_layout(keys) if is_preference else _usual_layout(keys)
    if layout and layout.kind not in ("text", "turn"):
        layout = _with_other_columns(layout, keys)
    return layout and replace(layout, description=_description(layout, keys))


def _named_layout(keys: Sequence[str], wanted: Sequence[str]) -> RecordSchema | None:
    plain = [plain_key(key) for key in keys]
    if not wanted or any(plain.count(plain_key(name)) != 1 for name in wanted):
        return None
    *parts, last = (keys[plain.index(plain_key(name))] for name in wanted)
    reasoning = key_like(parts[1:], _REASONING)
    columns = (*(part for part in parts if part != reasoning), last)
    rejected = key_like([key for key in keys if key not in columns], _REJECTED)
    if rejected and key_like([last], _CHOSEN):
        return RecordSchema("preference", columns, is_named=True, rejected=rejected, reasoning=reasoning)
    return RecordSchema("exchange" if parts else "named", columns, is_named=True, reasoning=reasoning)


def _preference_layout(keys: Sequence[str]) -> RecordSchema | None:
    chosen = keys_like(keys, "chosen") or keys_like(keys, _CHOSEN)
    rejected = keys_like(keys, "rejected") or keys_like(keys, _REJECTED)
    if len(chosen) != 1 or len(rejected) != 1:
        return None
    prompts = _prompt_columns(keys)
    chats = keys_like(keys, _CHAT)
    if len(chats) > 1:
        return None
    if chats:
        prompts = chats
    elif prompts is None:
        return None
    elif not prompts:
        prompts = keys_like(keys, f"{_CONTEXT}|{_TEXT}")
    return RecordSchema("preference", (*prompts, *chosen), rejected=rejected[0])


def _usual_layout(keys: Sequence[str]) -> RecordSchema | None:
    chats = keys_like(keys, _CHAT)
    replies = keys_like(keys, _REPLY)
    if len(chats) == 1:
        replies = replies or keys_like(keys, _CHOSEN)
        # Among several, none is known to answer the chat.
        return RecordSchema("chat", (chats[0],), reply=replies[0] if len(replies) == 1 else None)

    prompts = _prompt_columns(keys)
    is_quiz = bool(key_like(keys, _OPTION))
    if prompts and len(replies) == 1 and not is_quiz:
        return RecordSchema("exchange", (*prompts, replies[0]))

    labels = keys_like(keys, _LABEL)
    if prompts and not replies:
        return _labelled_layout(keys, prompts, labels or keys_like(keys, _CHOSEN)) or _turn_layout(keys, "message")

    texts = keys_like(keys, "texts?") or keys_like(keys, _TEXT)
    if len(texts) != 1 or prompts != [] or replies or chats or key_like(keys, f"{_CHOSEN}|{_REJECTED}"):
        return _turn_layout(keys, "message")
    if labels:
        is_turn = bool(key_like(keys, "role|speaker|sender"))
        return _turn_layout(keys, SAID) if is_turn else _labelled_layout(keys, texts, labels)
    return _labelled_layout(keys, texts, keys_like(keys, _DERIVED_TEXT)) or RecordSchema("text", (texts[0],))


def _turn_layout(keys: Sequence[str], said_pattern: str) -> RecordSchema | None:
    speaker = key_like(keys, SPEAKER)
    said = key_like(keys, said_pattern)
    return RecordSchema("turn", (speaker, said)) if speaker and said else None


def _prompt_columns(keys: Sequence[str]) -> list[str] | None:
    """The prompt, then the columns that give its context. None where several columns could be the prompt."""
    prompts = keys_like(keys, _PROMPT)
    contexts = keys_like(keys, _CONTEXT)
    leading = [key for key in prompts if key not in contexts] or prompts
    if len(leading) > 1:
        return None
    if not leading:
        return []
    return [*leading, *(key for key in contexts if key not in leading)]


def _labelled_layout(keys: Sequence[str], prompts: Sequence[str], labels: Sequence[str]) -> RecordSchema | None:
    """A text whose reply is its label.

    With any further column, the label could as well be a note about a document, or judge something else than the text.
    """
    others = [key for key in keys if key not in (*prompts, *labels)]
    if others != keys_like(others, f"{_BOOKKEEPING}|{_SYSTEM}|{_REASONING}"):
        return None
    # A label may be given twice, as a number and in words.
    labels = keys_like(labels, r"\w+_(text|name)") or keys_like(labels, r"(?!\w+_id$)\w+") or labels
    return RecordSchema("exchange", (*prompts, labels[0])) if len(labels) == 1 else None


def _with_other_columns(layout: RecordSchema, keys: Sequence[str]) -> RecordSchema | None:
    """Adds the columns that belong to a conversation without being its prompt or reply."""
    others = [key for key in keys if key not in (*layout.columns, layout.rejected, layout.reasoning)]
    if not layout.is_named:
        reasonings = keys_like(others, _REASONING)
        if len(reasonings) > 1:
            return None
        layout = replace(layout, reasoning=next(iter(reasonings), None))
    if layout.kind != "preference":
        # Where a label is the reply, another one only spells it differently.
        verdicts = [] if key_like(layout.columns[-1:], _LABEL) else keys_like(others, _VERDICT)
        layout = replace(layout, verdicts=tuple(verdicts), rejected=key_like(others, _REJECTED))
    if layout.kind in ("exchange", "preference"):
        layout = replace(layout, history=key_like(others, "history"))
    return replace(layout, system=key_like(others, _SYSTEM), tools=key_like(others, _TOOLS))


def _description(layout: RecordSchema, keys: Sequence[str]) -> str:
    *parts, last = layout.columns
    reply = f"{layout.reasoning} (as reasoning) + {last}" if layout.reasoning else last
    exchange = f"{' + '.join(parts)} → user, {reply} → assistant"
    if layout.kind == "preference":
        how = f"preference pairs: {exchange if parts else f'read from {reply}'}"
    elif layout.kind == "exchange":
        how = f"Alpaca: {exchange}" if plain_key(parts[0]) == "instruction" else exchange
    else:
        first = layout.columns[0]
        how = f"read from ShareGPT {first}" if plain_key(first) == "conversations" else f"read from {first}"
        if layout.reply:
            how += f", with {layout.reply} as the reply to a last prompt"
        if layout.reasoning:
            how += f", with {layout.reasoning} as the last reply's reasoning"
    used = [*layout.columns, layout.reply, layout.reasoning, layout.system, layout.tools, layout.history]
    if layout.rejected and layout.kind != "named":
        how += f", and {layout.rejected} is not learned"
        used.append(layout.rejected)
    if not layout.is_named and (label := key_like(layout.verdicts, REPLY_LABEL)):
        how += f", where {label} is true"
        used.append(label)
    unused = [key for key in keys if key.strip() and key not in used]
    return f"{how}; not used: {listing(unused, 6)}" if unused else how


def no_layout(keys: Sequence[str], wanted: Sequence[str]) -> BadRecord:
    names = listing([key for key in keys if key.strip()], 30) or "none"
    if wanted:
        return BadRecord(f"--columns asks for {listing(wanted, 30)}, but the columns are: {names}.")
    return BadRecord(
        f"cannot tell what to learn from the columns: {names}. Name them with --columns PROMPT REPLY or --columns TEXT."
    )


def listing(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(" ".join(name[:60].split()) for name in names[:most]) + more
