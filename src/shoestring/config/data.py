"""Settings for reading data and cutting it into steps."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, model_validator

from shoestring.config.section import Bytes, Section, Texts, setting


def _numbers(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("give an encoding such as utf-8, cp1252 or shift_jis") from None
    return name


class DataConfig(Section):
    """Data"""

    seq_len: int | None = setting(None, "Tokens in a row. By default it follows the data and the model.", ge=2)
    batch_tokens: int | None = setting(
        None, "Tokens in an optimizer step, in whole rows. By default it follows the size of the data.", ge=1
    )
    holdout: float | None = setting(
        None, "Share held out for evaluation; 0 for none. By default 0.05, up to 131,072 tokens a source.", ge=0, lt=1
    )
    eval_data: Texts = setting((), "Evaluate on these sources instead of holding data out.")
    test_holdout: float = setting(0.0, "Share held out to be scored once, at the end.", ge=0, lt=1)
    test_data: Texts = setting((), "Sources to score once, at the end.")
    weights: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_numbers)] = setting(
        (), "One number a source: its share of the rows. By default every example is used once an epoch."
    )
    max_examples: int | None = setting(None, "Use only the first so many examples of each source.", ge=1)
    pack: bool = setting(True, "Put several short examples in a row; they cannot see each other.")
    shuffle: bool = setting(True, "Reshuffle for each epoch. Without it, the order is the files'.")
    order: str | None = setting(None, "A file of example numbers, from 0, to train on in that order.")
    columns: Texts = setting((), "The column of texts or conversations; or those of the prompt, then the reply's.")
    assistant: Texts = setting((), "In chat logs with names of their own: who gives the replies. Others are the user.")
    chat_template: str | None = setting(None, "A Jinja file, or chatml, headings or plain. By default the model's own.")
    score: Literal["replies", "all"] = setting("replies", "Which tokens of a conversation are learned.")
    special_tokens: bool = setting(False, "Read strings such as <|endoftext|> in the data as tokens, not as text.")
    clean_text: bool = setting(False, "Strip Markdown from documents and repair mojibake.")
    skip_bad: bool = setting(False, "Skip and count records that cannot be read, instead of stopping.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = setting(
        None, "The encoding of the files that are not Unicode. By default it is detected."
    )
    ipfs_gateway: str | None = setting(None, "The gateway for ipfs:// sources. By default $IPFS_GATEWAY or kubo's.")
    ipfs_limit: Bytes = setting(2**30, "The most to fetch for an ipfs:// source, such as 200MiB.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.holdout or 0) + self.test_holdout >= 1:
            raise ValueError("--holdout and --test-holdout together leave nothing to train on.")
        for first, second in (("order", "weights"), ("eval_data", "holdout"), ("test_data", "test_holdout")):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"Give --{first} or --{second}, not both.".replace("_", "-"))
        return self
