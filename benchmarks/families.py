"""Hold every model type that transformers offers as a causal or an image-text model to plain transformers.

    python benchmarks/families.py RESULTS_FOLDER [TYPE ...]

Each type's default config is cut to a few layers and planned at its full width. It is then made tiny, saved as a
checkpoint with random weights, and trained for two steps on packed rows with its weights offloaded. The losses,
gradient norms and weights must be those of a plain loop over one document at a time, and the result must have the
checkpoint's tensor names. A refusal counts only if it comes before any weight is read.

A type runs in a forked process with limits on time and memory, and its result is kept in the folder. A second call
runs only the types that are named or, with none named, those that have failed. The summary is the list in
docs/models.md. The exit status is 1 if any type crashed or learned something else.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import textwrap
import traceback
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto import modeling_auto

import shoestring
from shoestring.modeling.tiny import FIRST_PLAIN_TOKEN, VOCABULARY, tiny_configs

IMAGE_TEXT_TYPES = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
TYPES = sorted(IMAGE_TEXT_TYPES | set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
FAILURES = ("crashed", "wrong")

MOST_SECONDS = 90
MOST_BYTES = 12 * 2**30
MOST_PARAMETERS = 80_000_000
DEPTH = 4
DEPTH_NAMES = re.compile(r"^(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth|num_blocks)$")
RANDOMNESS = re.compile(r"drop|jitter|noise")
STEP_LENGTH = 0.05  # The rate is this over the first gradient's norm, so that no type diverges.
TOLERANCE = 1e-3  # This is relative, and leaves room for fp32 sums in another order.

# Two steps, each of all six documents.
SETTINGS = {
    "seq_len": 32,
    "batch_tokens": 6 * 32,
    "micro_batch": 2,
    "epochs": 2,
    "holdout": 0,
    "optimizer": "sgd",
    "weight_decay": 0,
    "schedule": "constant",
    "warmup": 0,
    "clip": 0,
    "precision": "exact",
    "compute": "fp32",
    "router_loss": 0,
    "offload": "host",
    "recompute": "on",
    "compile": "off",
    "keep": 0,
}
DOCUMENT_TOKENS = (4, 17, 9, 6, 21, 11)

# The defaults of these types make no working model, so they get the settings that their checkpoints have.
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 1}}
COMPASS = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
GLM_VISION = {"text_config": {"rope_parameters": HALF_ROTARY}}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
CHANGES = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "chameleon": IMAGE_TOKENS,
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_ocr2": {"text_config": EXPERTS | {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "deepseek_v2": EXPERTS,
    "diffusion_gemma": {"text_config": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704}},
    "dots1": EXPERTS,
    "emu3": IMAGE_TOKENS,
    # At its full depth, rounding alone moves the gradients of a random model by more than the tolerance.
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ALTERNATING},
    **dict.fromkeys(("glm46v", "glm4v", "glmga"), GLM_VISION),
    "glm4v_moe": {"text_config": GLM_VISION["text_config"] | {"head_dim": 128}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8", "spatial_target_layers": [1]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "kolibri1_1": {"num_hidden_layers": 10, "num_experts": 16},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "xmod": {"default_language": "en_XX"},
}


class NoCheckpoint(Exception):
    """Plain transformers cannot build this type, or cannot run a tiny version of it on text."""


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in IMAGE_TEXT_TYPES else AutoModelForCausalLM


def default_config(model_type):
    return AutoConfig.for_model(model_type, **copy.deepcopy(CHANGES.get(model_type, {})))


def simplify(config):
    """Removes randomness, and all but a few layers. Each kind of layer keeps a place."""
    sizes = vars(config)
    layers = config.to_dict().get("per_layer_config")
    depths = [value for name, value in sizes.items() if DEPTH_NAMES.search(name) and type(value) is int]
    depth = max(depths, default=0)
    lists = [name for name, value in sizes.items() if isinstance(value, list | tuple) and len(value) == depth]
    kinds = [str([sizes[name][index] for name in lists]) for index in range(depth)]
    kept = {kinds.index(kind) for kind in kinds} | {depth - 1}
    for index in range(depth):
        if len(kept) < DEPTH:
            kept.add(index)
    kept = sorted(kept)

    for name, value in sizes.items():
        if isinstance(value, PreTrainedConfig):
            simplify(value)
        elif RANDOMNESS.search(name) and type(value) is float:
            sizes[name] = 0.0
        elif DEPTH_NAMES.search(name) and type(value) is int:
            sizes[name] = min(value, len(kept))
        elif name in lists and depth > DEPTH:
            sizes[name] = [value[index] for index in kept]
    if layers:
        by_index = {int(index): layer for index, layer in layers.items()}
        config.per_layer_config = {new: by_index[old] for new, old in enumerate(kept) if old in by_index}


def without_randomness(config):
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            without_randomness(value)
        elif RANDOMNESS.search(name) and type(value) is float:
            vars(config)[name] = 0.0


def save_tokenizer(folder):
    words = {f"w{index}": index for index in range(VOCABULARY)}
    core = Tokenizer(models.WordLevel(words, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=f"w{VOCABULARY - 1}")
    tokenizer.save_pretrained(folder)


def write_documents(path):
    rng = random.Random(0)
    with path.open("w") as file:
        for length in DOCUMENT_TOKENS:
            words = [f"w{rng.randrange(FIRST_PLAIN_TOKEN, VOCABULARY - 1)}" for _ in range(length)]
            print(json.dumps({"text": " ".join(words)}), file=file)


def save_checkpoint(model_type, folder):
    """Saves a tiny model with random weights. Returns its config at full width, and the model as it loads again."""
    build, errors = auto_class(model_type), []
    # In some types other settings refer to layers by number, so those keep their depth.
    for prepare in (simplify, without_randomness):
        config = default_config(model_type)
        prepare(config)
        for tiny in tiny_configs(config):
            tower = getattr(tiny, "vision_config", None)
            if hasattr(tower, "out_hidden_size"):  # Some configs are saved only if the tower's output fits the text.
                tower.out_hidden_size = tiny.get_text_config().hidden_size
            try:
                with torch.device("meta"):
                    parameters = build.from_config(tiny).num_parameters()
                if parameters > MOST_PARAMETERS:
                    raise ValueError(f"The tiny version has {parameters:,} parameters.")
                torch.manual_seed(0)
                model = build.from_config(tiny, dtype=torch.float32)
                with torch.no_grad():
                    for weight in model.parameters():  # A gate that starts at zero would hide the path behind it.
                        if weight.is_floating_point():
                            weight.add_(torch.randn_like(weight), alpha=0.02)
                document_loss(model, torch.arange(FIRST_PLAIN_TOKEN, 20)).backward()
                model.save_pretrained(folder)
                return config, load(model_type, folder)
            except Exception as error:
                traceback.print_exc()
                errors.append(error)
    raise NoCheckpoint(describe(errors[0])) from errors[0]


def load(model_type, folder):
    model, report = auto_class(model_type).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], f"{folder.name} lacks {sorted(report['missing_keys'])[0]}"
    return model


def document_loss(model, ids):
    all_text = {"mm_token_type_ids": torch.zeros_like(ids)[None]} if model.config.model_type == "molmo2" else {}
    logits = model(input_ids=ids[None], **all_text, use_cache=False).logits[0, :-1]
    return F.cross_entropy(logits, ids[1:], reduction="sum")


def backward(model, documents):
    """Returns the mean loss and the norm of its gradient."""
    model.zero_grad()
    loss = sum(document_loss(model, ids) for ids in documents) / sum(len(ids) - 1 for ids in documents)
    loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return loss.item(), torch.nn.utils.get_total_norm(gradients).item()


def train_plainly(model, documents):
    """Takes two steps. Returns their rate, and their losses and gradient norms."""
    first_loss, first_norm = backward(model.train(), documents)
    rate = STEP_LENGTH / first_norm
    optimizer = torch.optim.SGD(model.parameters(), rate)
    optimizer.step()
    second_loss, second_norm = backward(model, documents)
    optimizer.step()
    return rate, {"loss": [first_loss, second_loss], "grad_norm": [first_norm, second_norm]}


def sees_later_tokens(model):
    ids = torch.arange(FIRST_PLAIN_TOKEN, 22)
    changed = torch.cat([ids[:10], ids[10:] + 50])
    with torch.no_grad():
        first, second = (model(input_ids=row[None], use_cache=False).logits[0, :10] for row in (ids, changed))
    return (first - second).norm() > 1e-5 * first.norm()


def tensor_shapes(folder):
    return {name: tensor.shape for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def find_difference(model_type, model, folder):
    """Trains both ways, and says how the run differs from plain transformers, if it does."""
    if sees_later_tokens(model):
        return "It is accepted although it sees later tokens."
    base, run, data, tokenizer = (folder / name for name in ("base", "run", "documents.jsonl", "tokenizer"))
    save_tokenizer(tokenizer)  # Beside a config, transformers would rebuild it as that family's own.
    write_documents(data)
    preview = shoestring.preview(base, data, tokenizer=tokenizer, seq_len=SETTINGS["seq_len"], holdout=0)
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rate, expected = train_plainly(model, [torch.as_tensor(ids).long() for _, ids, _ in preview.examples()])
    shoestring.train(base, data, out=run, tokenizer=tokenizer, lr=rate, **SETTINGS)

    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for name, values in expected.items():
        found = [line[name] for line in lines if name in line]
        if not torch.allclose(torch.tensor(found), torch.tensor(values), rtol=TOLERANCE / 10, atol=0):
            return f"{name} is {found}, not {values}."

    names = tensor_shapes(run / "model").items() ^ tensor_shapes(base).items()
    if names:
        return f"Only one of the result and its base has {min(names)[0]}."
    trained = load(model_type, run / "model").state_dict()
    for name, tensor in model.state_dict(keep_vars=True).items():
        error = (trained[name].double() - tensor.double()).norm()
        change = (tensor.double() - start[name].double()).norm()
        # What gets no gradient, such as a tower, must stay exactly as it was.
        rounding = 0 if tensor.grad is None else 1e-6 * tensor.double().norm()
        if error > TOLERANCE * change + rounding:
            return f"{name} is off by {error:.1e}, after moving by {change:.1e}."
    return None


def check(model_type, folder):
    """Returns the outcome for one type, and any detail."""
    base, wide = folder / "base", folder / model_type
    model, missing = None, None
    try:
        config = default_config(model_type)
    except Exception as error:
        return "not tried, since it has no default config", describe(error)
    try:
        config, model = save_checkpoint(model_type, base)
    except NoCheckpoint as error:
        missing = error

    config.save_pretrained(wide)
    try:
        estimate = shoestring.plan(wide, gpu_memory="80GiB", host_memory="4000GiB")
    except shoestring.UserError as error:
        return refusal_kind(str(error), missing), str(error).replace(f"{folder}{os.sep}", "")
    if missing:
        return "planned but not trained, since no tiny version runs", str(missing)

    difference = find_difference(model_type, model, folder)
    if difference:
        return "wrong", difference
    structure = estimate.profile.structure
    schedule = "block by block" if structure.layerwise else "whole"
    rows = "packed" if structure.supports_packing else "unpacked"
    return f"{schedule}, {rows}", ""


def refusal_kind(message, missing):
    if "later tokens" in message:
        return "refused, since it sees later tokens"
    if "encoder-decoder" in message:
        return "refused, as an encoder-decoder"
    if "Cannot load" in message and missing:
        return "not tried, since its default config builds no model here"
    return "refused for another reason"


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def run_limited(model_type, results):
    """Runs in the forked process. All that it prints goes to the type's log."""
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with (results / f"{model_type}.log").open("w") as log, tempfile.TemporaryDirectory() as folder:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
        os.environ["SHOESTRING_CACHE"] = str(Path(folder, "cache"))
        try:
            outcome = check(model_type, Path(folder))
        except Exception as error:
            traceback.print_exc()
            outcome = "crashed", describe(error)
    (results / f"{model_type}.json").write_text(json.dumps(outcome))


def outcome_of(model_type, results):
    path = results / f"{model_type}.json"
    return json.loads(path.read_text()) if path.exists() else ("crashed", "It was killed, or has not run.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*")
    arguments = parser.parse_args()
    results = arguments.results
    results.mkdir(parents=True, exist_ok=True)

    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Whatever is imported on first use is imported here, once, and not in every fork.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOESTRING_CACHE"] = str(Path(folder, "cache"))
        check("llama", Path(folder))

    for model_type in arguments.types or [name for name in TYPES if outcome_of(name, results)[0] in FAILURES]:
        (results / f"{model_type}.json").unlink(missing_ok=True)
        process = multiprocessing.get_context("fork").Process(target=run_limited, args=(model_type, results))
        process.start()
        process.join()
        print(model_type, *outcome_of(model_type, results), sep="\t", file=sys.stderr, flush=True)

    by_outcome = defaultdict(list)
    for model_type in arguments.types or TYPES:
        by_outcome[outcome_of(model_type, results)[0]].append(f"`{model_type}`")
    print(f"transformers {transformers.__version__}")
    for outcome, names in sorted(by_outcome.items()):
        entry = f"**{outcome.capitalize()}** ({len(names)}): {', '.join(names)}"
        print(f"\n{textwrap.fill(entry, 120, break_on_hyphens=False)}")
    sys.exit(any(outcome in by_outcome for outcome in FAILURES))


if __name__ == "__main__":
    main()
