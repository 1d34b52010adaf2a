"""The model card of an export. It names no data and no local path, because it may be published."""

import math
from typing import Any

import torch
import yaml

from shoestring.models.save import Training

_CHAT_PROMPT = '[{"role": "user", "content": "Hello!"}]'


def model_card(name: str, model: Any, tokenizer: Any, dtype: torch.dtype, training: Training | None) -> str:
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["shoestring"]}
    is_chat = training.format == "chat" if training else bool(tokenizer.chat_template)
    stop_tokens = model.generation_config.eos_token_id
    facts = {
        "Architecture": f"{model.config.model_type}, {model.num_parameters():,} parameters",
        "Weights": str(dtype).removeprefix("torch."),
        "Prompts": "conversations, through the tokenizer's chat template" if is_chat else "text to continue",
        "Stop token ids": stop_tokens,
    }
    if training:
        facts["Training"] = f"{training.step:,} steps, with shoestring"
        if training.eval_loss is not None:
            facts["Held-out loss"] = (
                f"{training.eval_loss:.4f} (perplexity {math.exp(min(training.eval_loss, 99)):.2f})"
            )
        if training.base_model:
            header |= {"base_model": training.base_model, "base_model_relation": "finetune"}
            facts["Base model"] = f"{training.base_model}, whose licence and limits apply"
            facts["Base revision"] = training.base_revision
    listing = "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact is not None)
    package = type(model).__module__.rpartition(".")[0]
    own_class = f"import {package}  # teaches transformers this architecture\n" * package.startswith("shoestring.")
    return f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# {name}

{listing}

```python
{own_class}from transformers import pipeline

generate = pipeline("text-generation", model={name!r})
print(generate({_CHAT_PROMPT if is_chat else '"Once upon a time"'}))
```
"""
