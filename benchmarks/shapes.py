"""Models of known shapes with random weights, and rows of random words for them."""

import json
import random
from itertools import pairwise

import torch
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def llama(width, inner, blocks, heads, key_heads, vocabulary, family="llama", **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": family, "max_position_embeddings": 32768} | sizes | heads | more


SHAPES = {
    "tiny": llama(128, 256, 4, 4, 2, 512),
    "135m": llama(576, 1536, 30, 9, 3, 49152),
    "1b": llama(2048, 8192, 16, 32, 8, 128256),
    "3b": llama(4096, 11008, 14, 32, 32, 32000),  # half of 6b, so that DeepSpeed fits in 128 GiB of RAM
    "6b": llama(4096, 11008, 28, 32, 32, 32000),
    "8b": llama(4096, 14336, 32, 32, 8, 128256),
    "gpt-j-6b": {"model_type": "gptj"},  # its config's defaults are the real model's
    "qwen3-1.7b": llama(2048, 6144, 28, 16, 8, 151936, "qwen3", head_dim=128, tie_word_embeddings=True),
    "gemma3-1b": llama(1152, 6912, 26, 4, 1, 262144, "gemma3_text", head_dim=256, sliding_window=512),
    "moe-1b": llama(1024, 2048, 12, 16, 4, 32000, "mixtral", num_local_experts=16, num_experts_per_tok=2),
}


def config_of(shape):
    return AutoConfig.for_model(**SHAPES[shape], bos_token_id=None, eos_token_id=0, pad_token_id=None)


def write_model(folder, shape):
    """Unless it is there already."""
    with FileLock(f"{folder}.lock"):
        if not (folder / "tokenizer.json").exists():
            torch.manual_seed(0)
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                model = AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16)
            model.save_pretrained(folder, max_shard_size="2GB")
            del model
            torch.cuda.empty_cache()
            write_tokenizer(folder, shape)
    return folder


def write_tokenizer(folder, shape):
    words = {"<eos>": 0} | {f"w{number}": number for number in range(1, config_of(shape).vocab_size)}
    core = Tokenizer(models.WordLevel(words, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)


def write_rows(path, shape, rows, seq_len, documents=1):
    """Each row is filled by so many documents of random lengths."""
    rng, vocabulary, lengths = random.Random(rows), config_of(shape).vocab_size, []
    for _ in range(rows):
        edges = [0, *sorted(rng.sample(range(8, seq_len - 8, 8), documents - 1)), seq_len]
        lengths += [stop - start for start, stop in pairwise(edges)]
    texts = (" ".join(f"w{rng.randrange(1, vocabulary)}" for _ in range(length - 1)) for length in lengths)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
