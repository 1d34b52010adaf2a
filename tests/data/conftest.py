import json
from itertools import count
from pathlib import Path

import pytest
from tiny import tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from shoestring.config.settings import DataConfig
from shoestring.data.corpus import prepare


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write():
    """Save text, bytes or a list of JSONL records under a relative name."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def load():
    def load(*sources, tokenizer=None, seed=0, context_tokens=None, **settings):
        tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
        return prepare(sources, tokenizer, DataConfig(**settings), seed=seed, context_tokens=context_tokens)

    return load


@pytest.fixture
def learned(load):
    """Each example as text: a conversation with «marks» around what is scored, a document without."""

    def learned(*sources, tokenizer=None, **settings):
        tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
        texts = []
        for _, ids, scored in load(*sources, tokenizer=tokenizer, **settings).examples():
            edges = [0, *(i for i in range(1, len(ids)) if scored[i] != scored[i - 1]), len(ids)]
            runs = [tokenizer.decode(ids[edges[i] : edges[i + 1]]) for i in range(len(edges) - 1)]
            marked = "".join(f"«{run}»" if number % 2 else run for number, run in enumerate(runs))
            texts.append(tokenizer.decode(ids) if scored[1:].all() else marked)
        return texts

    return learned


@pytest.fixture
def chat(write):
    """A file with one conversation whose turns alternate, the user's first."""
    numbers = count()

    def chat(*texts):
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return write(f"chat{next(numbers)}.jsonl", [{"messages": turns}])

    return chat


@pytest.fixture
def merging_tokenizer():
    """A tokenizer that has learned merges from `text`: GPT-2's kind, or Llama 2's, with a BOS and a leading ▁."""

    def build(kind, text, template=None):
        core = Tokenizer(models.BPE())
        if kind == "gpt2":
            core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
            core.post_processor = processors.ByteLevel(trim_offsets=True)
            alphabet = pre_tokenizers.ByteLevel.alphabet()
        else:
            core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            core.decoder = decoders.Metaspace()
            core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
            alphabet = [*map(chr, range(33, 127)), "\n", "▁"]
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator([text[at : at + 50] for at in range(0, min(len(text), 5000), 50)], trainer)
        tokens = {"eos_token": "</s>", "pad_token": "</s>", "bos_token": "<s>"}
        return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens)

    return build
