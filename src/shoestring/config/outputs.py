"""Settings for what comes out of a model: reports, generated text and exports."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeInt, model_validator

from shoestring.config.section import AS_LIST, Section, Texts, setting


class ReportConfig(Section):
    """Reports"""

    tensorboard: bool = setting(False, "Also log to TensorBoard, in RUN/tensorboard.")
    wandb: str | None = setting(None, "Also log to this Weights & Biases project. Uploads settings and samples.")
    profile: bool = setting(False, "Trace two steps to RUN/trace.json, and print where the time and FLOPs go.")
    attention_layers: Annotated[tuple[int, ...], AS_LIST] = setting(
        (), "Draw the attention of these layers in the report; 0 is the first, -1 the last.", max_length=16
    )
    attention_heads: Annotated[tuple[NonNegativeInt, ...], AS_LIST] = setting(
        (0,), "The heads to draw in each of the --attention-layers.", min_length=1, max_length=16
    )


class SamplingConfig(Section):
    """Generation"""

    max_tokens: int = setting(512, "Most tokens in a reply.", ge=1)
    temperature: float = setting(0.7, "Randomness of a reply: higher is more random, and 0 is greedy.", ge=0, le=100)
    top_p: float = setting(0.9, "Draw from the likeliest tokens that add up to this probability.", gt=0, le=1)
    top_k: int | None = setting(None, "Draw from at most so many tokens.", ge=1)
    repetition_penalty: float = setting(1.0, "Above 1, tokens already used become less likely.", ge=0.01, le=100)
    ban: Texts = setting((), "Words or phrases that a reply must not hold, in any letter case.")
    system: str | None = setting(None, "The system prompt of a conversation.")
    prompt_format: Literal["auto", "chat", "text"] = setting(
        "auto", "Answer the prompt as a chat, or continue it as text. auto follows the training."
    )
    compare: bool = setting(False, "Show the base model's reply beside the tuned one's.")
    base: str | None = setting(
        None, "Show this model's reply beside the tuned one's, instead of the model that the run began with."
    )


class ExportConfig(Section):
    """Export"""

    format: Literal["hf", "split", "layers"] = setting(
        "hf", "hf is a Hugging Face folder; split has a file a tensor; layers has a file a block."
    )
    dtype: Literal["same", "bf16", "fp16", "fp32"] = setting(
        "same", "The type of the exported weights. Any rounding is stochastic."
    )
    push: str | None = setting(None, "Also upload to this Hub repository, such as me/my-model.")
    public: bool = setting(False, "Make the repository of --push public. By default it is private.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.public and not self.push:
            raise ValueError("--public needs a repository: add --push NAME.")
        if self.push and self.format != "hf":
            raise ValueError("--push uploads only --format hf, which is what the Hub's users can load.")
        return self
