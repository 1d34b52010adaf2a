"""fp8 and MXFP4 releases, and checkpoints that hold tensors which their model has no place for."""

import itertools
import json
import math
import re
import shutil

import oracle
import pytest
import runs
import torch
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, save_tiny_model, tiny_config, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

import shoestring
from shoestring import UserError
from shoestring.config.settings import ModelConfig
from shoestring.modeling import load
from shoestring.modeling.resolve import find_model

FP8 = torch.float8_e4m3fn
WHOLE = 10**6  # a block's side that spans any matrix
PROJECTION = re.compile(r"layers\.\d+\..*(_proj|\.w\d)(\.weight)?$")
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """Tiny matrices are then decoded in several slices, as real ones are."""
    monkeypatch.setattr("shoestring.modeling.quantized._SLICE_VALUES", 480, raising=False)


def loaded(folder, dtype=torch.float32):
    """The model's tensors. It also checks that every block's weights were left on the disk."""
    lazy_weights = {}
    model = load.load_model(find_model(str(folder), ModelConfig()), dtype, lazy_weights=lazy_weights)
    assert set(lazy_weights) >= {name for name, _ in model.named_parameters() if ".layers." in name}
    return model.state_dict() | {name: read() for name, read in lazy_weights.items()}


def assert_equal(tensors, model):
    torch.testing.assert_close(tensors, dict(model.state_dict()), rtol=0, atol=0)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def to_fp8(weight, block):
    """The fp8 values, a scale for each block, and the floats that they stand for. It works one block at a time."""
    if weight.ndim == 3:
        experts = [to_fp8(matrix, block) for matrix in weight]
        return tuple(torch.stack(parts) for parts in zip(*experts, strict=True))
    height, width = block
    values = torch.empty_like(weight)
    meant = torch.empty_like(weight)
    scales = torch.empty(math.ceil(weight.shape[0] / height), math.ceil(weight.shape[1] / width))
    for row, column in itertools.product(*map(range, scales.shape)):
        place = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        scales[row, column] = weight[place].abs().max() / 448
        values[place] = (weight[place] / scales[row, column]).to(FP8).float()
        meant[place] = values[place] * scales[row, column]
    return values.to(FP8), scales, meant


def publish_in_fp8(folder, block, ending, reshape=None, beside=()):
    """Quantizes the folder's projections. Returns a second folder, with the floats that they stand for."""
    plain = shutil.copytree(folder, folder.with_name("plain"))
    quantized, floats = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if PROJECTION.search(name) and "vision" not in name:
            quantized[name], scales, floats[name] = to_fp8(weight, block)
            quantized[name + ending] = reshape(scales).contiguous() if reshape else scales
            for leaf in beside:
                quantized[f"{name.removesuffix('.weight')}.{leaf}"] = torch.tensor(0.3)
    assert floats
    change_tensors(folder, quantized)
    change_tensors(plain, floats)
    return plain


def compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def block_fp8(*block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block or None}


# The config's entry, then how the tensors are written. A block of 20 leaves a short one at each matrix's edge, where
# 32 rows with two scales could be mistaken for two blocks of 16.
FP8_RELEASES = {
    "blocks": (block_fp8(20, 12), {"block": (20, 12), "ending": "_scale_inv"}),
    "one scale": (
        block_fp8(),
        {"block": (WHOLE, WHOLE), "ending": "_scale_inv", "reshape": torch.squeeze, "beside": ["activation_scale"]},
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, {"block": (1, WHOLE), "ending": "_scale"}),
    "channels": (
        compressed_tensors(strategy="channel"),
        {"block": (1, WHOLE), "ending": "_scale", "beside": ["input_scale"]},
    ),
    "groups": (compressed_tensors(strategy="group", group_size=8), {"block": (1, 8), "ending": "_scale"}),
    "compressed blocks": (
        compressed_tensors(strategy="block", block_structure=[20, 20]),
        {"block": (20, 20), "ending": "_scale"},
    ),
    "modelopt rows": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        {"block": (1, WHOLE), "ending": "_scale", "reshape": torch.flatten},
    ),
}


@pytest.mark.parametrize("release", FP8_RELEASES)
def test_fp8_experts_and_attention_load_as_the_floats_that_they_stand_for(release, tmp_path):
    settings, layout = FP8_RELEASES[release]
    model = save_tiny_model(tmp_path / "model", "mixtral")
    plain = publish_in_fp8(model, **layout)
    change_config(model, quantization_config=settings)
    assert_equal(loaded(model), oracle.load(plain))


def test_block_scaled_fp8_loads_as_transformers_dequantizes_it(tmp_path):
    pytest.importorskip("accelerate")
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    publish_in_fp8(model, (8, 16), "_scale_inv")
    change_config(model, quantization_config=block_fp8(8, 16) | {"dequantize": True})
    expected = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    assert_equal(loaded(model, torch.bfloat16), expected)


@pytest.mark.parametrize("has_settings", [True, False])
def test_modelopt_scales_are_applied_and_the_result_is_a_plain_model(chats, tmp_path, has_settings):
    model = save_tiny_model(tmp_path / "model")
    plain = publish_in_fp8(model, (WHOLE, WHOLE), "_scale", torch.squeeze, beside=["input_scale"])
    change_tensors(model, {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)})
    if has_settings:
        (model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    run = runs.train(model, chats, tmp_path / "run")
    runs.assert_matches(run, oracle.train(plain, runs.examples_by_step(plain, chats), runs.adamw))
    assert not (run / "model" / "hf_quant_config.json").exists()


def test_a_multimodal_fp8_release_streams_and_keeps_its_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=tiny_config("mistral").to_dict(),
        vision_config=tower | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14},
    )
    model = tmp_path / "model"
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    plain = publish_in_fp8(model, (WHOLE, WHOLE), "_scale_inv", torch.squeeze, beside=["activation_scale"])
    change_config(model, quantization_config=block_fp8())
    assert_equal(loaded(model), AutoModelForImageTextToText.from_pretrained(plain))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """In MXFP4, with the published router settings and, as published, no dtype."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16, "sliding_window": 8}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model("gpt_oss", vocab_size=VOCABULARY, router_aux_loss_coef=0.9, **sizes, **counts)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.randint(118, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    change_tensors(folder, changes)
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []}, dtype=None)
    return folder


def dequantized_by_transformers(folder):
    pytest.importorskip("accelerate")
    settings = Mxfp4Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, dtype=torch.bfloat16)


def test_mxfp4_loads_as_transformers_dequantizes_it(gpt_oss):
    assert_equal(loaded(gpt_oss, torch.bfloat16), dequantized_by_transformers(gpt_oss))


def test_gpt_oss_trains_on_the_loss_that_transformers_gives_and_the_result_is_plain(gpt_oss, chats, tmp_path):
    reference = dequantized_by_transformers(gpt_oss).float()
    run = runs.train(gpt_oss, chats, tmp_path / "run", steps=1)
    examples = runs.examples_by_step(gpt_oss, chats)[0]
    total = 0.0
    for ids, scored in examples:
        ids = torch.as_tensor(ids).long()[None]
        labels = ids.masked_fill(~torch.as_tensor(scored), -100)
        total += reference(input_ids=ids, labels=labels).loss.item() * sum(scored[1:])
    assert runs.column(run, "loss") == pytest.approx([total / oracle.scored_tokens(examples)], rel=1e-5)

    assert "quantization_config" not in (run / "model" / "config.json").read_text()
    _, report = AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_a_quantized_release_is_planned_from_its_config_alone(gpt_oss, tmp_path):
    shutil.copy(gpt_oss / "config.json", tmp_path)
    quantized = shoestring.plan(tmp_path)
    change_config(tmp_path, quantization_config=None)
    assert quantized.profile.parameters == shoestring.plan(tmp_path).profile.parameters > 0


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "4 bits"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        (block_fp8() | {"expert_dtype": "fp4"}, "fp4 experts"),
        (compressed_tensors(type="int", num_bits=4), "int4"),
        (compressed_tensors(num_bits=4), "float4"),
        (compressed_tensors() | {"transform_config": {"config_groups": {}}}, "rotated"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_other_quantizations_are_refused_by_name_before_any_weight_is_needed(tmp_path, settings, name):
    tiny_config(quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"quantized with [^,]*{name}"):
        shoestring.plan(tmp_path)


def test_modelopt_in_four_bits_is_refused_by_its_own_file(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(UserError, match="NVFP4"):
        shoestring.plan(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.weight_scale_inv": None}, "its scales are missing"),
        ({f"{QUERY}.weight_scale_inv": torch.ones(4, 4)}, r"scales of the shape \[4, 4\]"),
        ({f"{QUERY}.pre_quant_scale": torch.ones(32)}, "no place for .*pre_quant_scale"),
    ],
)
def test_fp8_that_cannot_be_decoded_with_certainty_is_refused(tmp_path, changes, message):
    model = save_tiny_model(tmp_path / "model")
    publish_in_fp8(model, (16, 16), "_scale_inv")
    change_config(model, quantization_config=block_fp8(16, 16))
    change_tensors(model, changes)
    with pytest.raises(UserError, match=message):
        loaded(model)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{QUERY}.bias", torch.ones(32)),
        (f"{QUERY}.lora_A.weight", torch.ones(2, 32)),
        (f"{QUERY}.weight", torch.ones(32, 32, dtype=torch.int8)),
        ("model.layers.1.self_attn.q_norm.weight", torch.ones(8)),
        ("model.layers.2.input_layernorm.weight", torch.ones(32)),
        ("layers.2.input_layernorm.weight", torch.ones(32)),
        ("lm_head.bias", torch.ones(VOCABULARY)),
    ],
)
def test_a_tensor_that_would_change_the_output_is_never_dropped(llama, tmp_path, name, tensor):
    model = shutil.copytree(llama, tmp_path / "model")
    change_tensors(model, {name: tensor})
    with pytest.raises(UserError, match=re.escape(name)):
        loaded(model)


def test_separate_parts_are_named_and_stored_buffers_are_not(llama, tmp_path, capsys):
    model = shutil.copytree(llama, tmp_path / "model")
    change_tensors(model, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert_equal(loaded(model), oracle.load(llama))
    assert "neither runs" not in capsys.readouterr().err

    parts = {"model.layers.2.eh_proj.weight": torch.randn(32, 64), "mtp.fc.weight": torch.randn(32, 64)}
    change_tensors(model, parts)
    change_config(model, num_nextn_predict_layers=1)
    assert_equal(loaded(model), oracle.load(llama))
    assert "neither runs nor trains: model.layers.2.eh_proj.weight and 1 more" in capsys.readouterr().err
    unused = load.unused_tensors(find_model(str(model), ModelConfig()), torch.float32)
    torch.testing.assert_close({name: stored.read() for name, stored in unused.items()}, parts, rtol=0, atol=0)


def test_prediction_layers_reach_the_export_dequantized_through_a_resume(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model", num_nextn_predict_layers=1)
    name = "model.layers.2.eh_proj.weight"
    change_tensors(model, {name: torch.randn(32, 64)})
    plain = publish_in_fp8(model, (20, 20), "_scale_inv")
    change_config(model, quantization_config=block_fp8(20, 20))
    run = runs.stop_at(2, model, chats, tmp_path / "run", keep=1)
    shoestring.resume(run)
    runs.assert_same(run, runs.train(plain, chats, tmp_path / "unbroken"))

    exported = shoestring.export(run, tmp_path / "out").folder
    tensors = {key: tensor for file in exported.glob("*.safetensors") for key, tensor in load_file(file).items()}
    assert torch.equal(tensors[name], load_file(plain / "model.safetensors")[name])
    assert "quantization_config" not in (exported / "config.json").read_text()


def test_an_export_of_a_quantized_release_is_its_plain_bf16_model(gpt_oss, tmp_path):
    exported = shoestring.export(gpt_oss, tmp_path / "out").folder
    assert_equal(
        dict(AutoModelForCausalLM.from_pretrained(exported).state_dict()), dequantized_by_transformers(gpt_oss)
    )
