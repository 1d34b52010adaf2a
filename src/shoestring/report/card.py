"""The model card of an export. It names no data and no local path, because it may be published."""

import math
from typing import Any

import torch
import yaml
from transformers import AutoModelForImageTextToText

from shoestring.models.build import auto_class
from shoestring.models.description import Description, TrainingMetadata
from shoestring.models.source import has_own_code

_CHAT_PROMPT = (
    'turns = [{"role": "user", "content": "Hello!"}]',
    'inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")',
)
_TEXT_PROMPT = ('inputs = tokenizer("Once upon a time", return_tensors="pt")',)


def model_card(
    name: str,
    model: Any,
    tokenizer: Any,
    dtype: torch.dtype,
    training: TrainingMetadata | None,
    description: Description,
) -> str:
    task = "image-text-to-text" if auto_class(model.config) is AutoModelForImageTextToText else "text-generation"
    header = {**description.licence, "library_name": "transformers", "pipeline_tag": task, "tags": ["shoestring"]}
    is_chat = bool(tokenizer.chat_template)
    facts: dict[str, Any] = {
        "Architecture": f"{model.config.model_type}, {model.num_parameters():,} parameters",
        "Weights": str(dtype).removeprefix("torch."),
        "Prompts": "conversations, through the tokenizer's chat template" if is_chat else "text to continue",
        "Stop token ids": description.stop_tokens,
    }
    if training:
        facts["Training"] = (
            f"{training.step:,} steps on {'conversations' if training.format == 'chat' else 'text'}, with shoestring"
        )
        if training.eval_loss is not None:
            facts["Held-out loss"] = (
                f"{training.eval_loss:.4f} (perplexity {math.exp(min(training.eval_loss, 99)):.2f})"
            )
        if training.base_model:
            header |= {"base_model": training.base_model, "base_model_relation": "finetune"}
            facts["Base model"] = f"{training.base_model}, whose licence and limits apply"
            facts["Base revision"] = training.base_revision
    listing = "\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact is not None)
    return f"""---
{yaml.safe_dump(header, sort_keys=False)}---

# {name}

{listing}

```python
{_usage(name, model, is_chat)}
```
"""


def _usage(name: str, model: Any, is_chat: bool) -> str:
    lines = []
    package = type(model).__module__.rpartition(".")[0]
    if package.startswith("shoestring."):
        lines.append(f"import {package}  # teaches transformers this architecture")
    loader = auto_class(model.config).__name__
    trust = ", trust_remote_code=True" if has_own_code(model.config) else ""
    lines += [
        f"from transformers import {loader}, AutoTokenizer",
        "",
        f"model = {loader}.from_pretrained({name!r}{trust})",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})",
        *(_CHAT_PROMPT if is_chat else _TEXT_PROMPT),
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=100)[0]))",
    ]
    return "\n".join(lines)
