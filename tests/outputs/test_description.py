"""A result holds the base model's own files, with only what training changed."""

import json
import shutil

import pytest
import runs
import torch
from safetensors.torch import load_file, save_file
from tiny import CHATML, SPECIAL, VOCABULARY, save_tiny_model, tiny_config, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

import shoestring

QUICK = {"steps": 2, "holdout": 0, "precision": "exact", "compute": "fp32"}
DIGITS_TEXT = "a\n 12"
KEPT = {
    "LICENSE": "Anyone may use this.",
    "NOTICE.txt": "Made by the publisher.",
    "LICENSE-APACHE-2.0": "So may they use the code.",
    "MODEL_LICENSE.pdf": "And the weights.",
    "Qwen RESEARCH LICENSE AGREEMENT": "For research.",
    "USE_POLICY.md": "Do no harm.",
    "LICENSE.txt.guide": "That of a chunked model's guide.",
    "tokenizer.model": "a SentencePiece model",
    "preprocessor_config.json": '{"do_resize": true}',
    "processor_config.json": '{"patch_size": 4, "auto_map": {"AutoProcessor": "processing_own.OwnProcessor"}}',
    "processing_own.py": "from .resizing import resize\nraise SystemExit('the code ran')",
    "resizing.py": "resize = None",
    "special_tokens_map.json": '{"eos_token": "<|im_end|>"}',
}
LEFT_BEHIND = (
    "pytorch_model.bin",
    "consolidated.safetensors",
    "model-q4.gguf",
    "onnx/model.onnx",
    "original/tokenizer.model",
    "params.json",
    "trainer_state.json",
    "diary.txt",
    "secrets.json",
    "my_script.py",
    ".env",
    "DRIVER_LICENSE.jpg",
    "DRIVER_LICENSE.pdf",
    "LICENSE.key",
    "NOTICE to staff - private.docx",
    "NOTICE to staff.txt",
)


def read_json(path):
    return json.loads(path.read_text())


def change_json(path, *dropped, **changes):
    content = {key: value for key, value in read_json(path).items() if key not in dropped}
    path.write_text(json.dumps(content | changes))


def save_published_model(folder):
    """A tiny Llama in the form of SmolLM2's files, which transformers 4 wrote."""
    save_tiny_model(folder, vocab_size=VOCABULARY + 1)
    (folder / "chat_template.jinja").unlink()
    old_keys = {"rope_theta": 100000, "rope_scaling": None, "torch_dtype": "bfloat16", "transformers_version": "4.42.3"}
    change_json(folder / "config.json", "rope_parameters", "dtype", **old_keys, eos_token_id=2, publishers_key=[1])
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.2}')
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĠ"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ċ", "Ġ")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": SPECIAL[1:], "chat_template": CHATML}
    roles = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | roles))
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base model scores 99.")
    for name, text in (KEPT | dict.fromkeys(LEFT_BEHIND, "stale")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return save_published_model(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return runs.write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", [(DIGITS_TEXT, "Twelve.")])


@pytest.fixture(scope="module")
def results(published, pairs, tmp_path_factory):
    """The folders of a run that lost its base model, was resumed and has removed the checkpoint it resumed from."""
    folder = tmp_path_factory.mktemp("results")
    base = shutil.copytree(published, folder / "base")
    run = shoestring.train(base, pairs, out=folder / "run", keep=1, save_every=1, **QUICK).run
    shutil.rmtree(base)
    shoestring.resume(run, steps=4)
    (run / "model" / "diary.txt").write_text("mine")
    exported = shoestring.export(run, folder / "export").folder
    (run / "model" / "diary.txt").unlink()
    return {"model": run / "model", "checkpoint": run / "checkpoints" / "step-00000004", "export": exported}


@pytest.fixture(params=["model", "checkpoint", "export"])
def result(results, request):
    return results[request.param]


def test_the_config_and_template_are_where_the_base_had_them(published, result):
    assert read_json(result / "config.json") == read_json(published / "config.json") | {"torch_dtype": "float32"}
    assert (result / "generation_config.json").read_bytes() == (published / "generation_config.json").read_bytes()
    settings = read_json(result / "tokenizer_config.json")
    expected = read_json(published / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    assert settings.items() >= expected.items()
    assert "extra_special_tokens" not in settings  # transformers 4 fails on the list that version 5 puts there


def test_the_tokenizer_is_kept_as_published(published, result):
    assert (result / "tokenizer.json").read_bytes() == (published / "tokenizer.json").read_bytes()
    expected = Tokenizer.from_file(str(published / "tokenizer.json")).encode(DIGITS_TEXT).ids
    assert len(expected) == 4
    assert AutoTokenizer.from_pretrained(result)(DIGITS_TEXT)["input_ids"] == expected


def test_training_uses_the_tokens_of_the_published_tokenizer(published, pairs):
    ((_, ids, _),) = shoestring.preview(published, pairs).examples()
    prompt = f"<|im_start|>user\n{DIGITS_TEXT}<|im_end|>\n<|im_start|>assistant\n"
    expected = Tokenizer.from_file(str(published / "tokenizer.json")).encode(prompt).ids
    assert ids[: len(expected)].tolist() == expected


@pytest.mark.parametrize("asks_for_bos", [True, False])
def test_a_bos_that_only_the_settings_ask_for_is_trained_with_and_kept(asks_for_bos, published, tmp_path):
    base = shutil.copytree(published, tmp_path / "base")
    change_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", add_bos_token=asks_for_bos)
    expected = Tokenizer.from_file(str(base / "tokenizer.json")).encode("ab").ids
    assert len(expected) == 2
    if asks_for_bos:
        expected = [SPECIAL.index("<|im_start|>"), *expected]
    (tmp_path / "text.txt").write_text("ab")
    ((_, ids, _),) = shoestring.preview(base, tmp_path / "text.txt").examples()
    assert ids[:-1].tolist() == expected

    result = shoestring.export(base, tmp_path / "export").folder
    assert Tokenizer.from_file(str(result / "tokenizer.json")).encode("ab").ids == expected
    assert AutoTokenizer.from_pretrained(result)("ab")["input_ids"] == expected
    assert read_json(result / "tokenizer_config.json")["add_bos_token"] == asks_for_bos


def test_the_processor_and_licence_are_kept_and_nothing_stale_or_private(result):
    files = {path.relative_to(result).as_posix() for path in result.rglob("*")}
    assert {name: (result / name).read_text() for name in files & KEPT.keys()} == KEPT
    assert files.isdisjoint(LEFT_BEHIND)


def test_the_card_names_the_licence_but_not_the_claims_of_the_base(results):
    card = (results["export"] / "README.md").read_text()
    assert "license: apache-2.0" in card and "scores 99" not in card


def test_new_tokens_a_new_template_and_its_stop_token_reach_every_file(published, pairs, tmp_path):
    base = shutil.copytree(published, tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    template = CHATML.replace("<|im_end|>", "<over>")
    (tmp_path / "own.jinja").write_text(template)
    settings = {"add_tokens": ["<over>"], "chat_template": tmp_path / "own.jinja", "keep": 0}
    run = shoestring.train(base, pairs, out=tmp_path / "run", **QUICK | settings).run
    result = shoestring.export(run, tmp_path / "export", dtype="bf16").folder
    new_id = VOCABULARY + 1

    rows = len(load_file(result / "model.safetensors")["model.embed_tokens.weight"])
    assert rows > new_id
    assert read_json(result / "config.json") == read_json(base / "config.json") | {"vocab_size": rows}
    before, after = read_json(base / "tokenizer.json"), read_json(result / "tokenizer.json")
    assert after | {"added_tokens": after["added_tokens"][:-1]} == before
    assert Tokenizer.from_file(str(result / "tokenizer.json")).encode("<over>").ids == [new_id]
    assert read_json(result / "added_tokens.json") == {"<over>": new_id}
    assert read_json(result / "generation_config.json") == {"eos_token_id": [new_id, 2], "temperature": 0.2}
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert read_json(result / name)["chat_template"] == template
    assert AutoTokenizer.from_pretrained(result).chat_template == template


def test_a_local_path_in_the_files_of_the_base_is_not_passed_on(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    change_json(base / "config.json", _name_or_path="/home/ada/private")
    change_json(base / "tokenizer_config.json", special_tokens_map_file="C:\\Users\\ada\\private.json")
    result = shoestring.export(base, tmp_path / "export").folder
    assert [path.name for path in result.glob("*.json") if "private" in path.read_text()] == []


def test_several_named_templates_are_all_kept(tmp_path):
    templates = {"default": CHATML, "tool_use": "Tools. " + CHATML}
    base = save_tiny_model(tmp_path / "base", chat_template=templates)
    result = shoestring.export(base, tmp_path / "export").folder
    assert AutoTokenizer.from_pretrained(result).chat_template == templates


def test_a_model_from_scratch_takes_its_config_and_tokenizer_each_from_its_own_place(published, llama, pairs, tmp_path):
    sizes = shutil.copy(published / "config.json", tmp_path / "sizes.json")
    run = shoestring.train(sizes, pairs, out=tmp_path / "run", from_scratch=True, tokenizer=llama, keep=0, **QUICK).run
    assert read_json(run / "model" / "config.json") == read_json(sizes) | {"torch_dtype": "float32"}
    assert (run / "model" / "tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()


def test_with_another_tokenizer_the_stop_token_of_the_base_does_not_stop_an_ordinary_one(llama, pairs, tmp_path):
    letter = tiny_tokenizer().convert_tokens_to_ids("e")
    base = save_tiny_model(tmp_path / "base", bos_token_id=letter, eos_token_id=letter)
    run = shoestring.train(base, pairs, out=tmp_path / "run", from_scratch=True, tokenizer=llama, keep=0, **QUICK).run
    assert read_json(run / "model" / "generation_config.json")["eos_token_id"] == [2, 0]
    config = read_json(run / "model" / "config.json")
    assert (config["bos_token_id"], config["eos_token_id"]) == (0, 0)


LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [
        ("llama", {"rope_theta": 500000.0, "rope_scaling": LLAMA_3}),
        ("phi", {"rope_theta": 20000.0, "partial_rotary_factor": 0.25}),
        ("phi3", {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64}),
        ("qwen3_moe", {"rope_theta": 1e6, "num_experts": 4}),
        ("gpt_neox", {"rotary_emb_base": 20000, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 20000.0, "rope_scaling": LINEAR}),
    ],
)
def test_the_export_of_a_result_of_version_0_2_gets_the_keys_that_transformers_4_reads(family, old_keys, tmp_path):
    old = save_tiny_model(tmp_path / "old", family, **json.loads(json.dumps(old_keys)))
    change_json(old / "tokenizer_config.json", extra_special_tokens=SPECIAL[1:])
    training = {"base_model": "", "base_revision": None, "format": "chat", "step": 2, "eval_loss": None}
    (old / "shoestring.json").write_text(json.dumps(training))
    result = shoestring.export(old, tmp_path / "export").folder

    config, settings = read_json(result / "config.json"), read_json(result / "tokenizer_config.json")
    assert {key: config.get(key) for key in old_keys} == old_keys
    assert AutoConfig.from_pretrained(result).rope_parameters == AutoConfig.from_pretrained(old).rope_parameters
    assert (settings["tokenizer_class"], settings["chat_template"]) == ("PreTrainedTokenizerFast", CHATML)
    assert settings["additional_special_tokens"] == SPECIAL[1:] and "extra_special_tokens" not in settings


def test_a_quantized_base_gives_a_result_that_does_not_claim_to_be(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    tensors, name = load_file(base / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(2.0)}
    save_file(tensors, base / "model.safetensors")
    plain = read_json(base / "config.json")
    change_json(base / "config.json", quantization_config={"quant_method": "fp8"})
    (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    result = shoestring.export(base, tmp_path / "export").folder
    assert read_json(result / "config.json") == plain
    assert not (result / "hf_quant_config.json").exists()
    assert load_file(result / "model.safetensors").keys() == tensors.keys() - {f"{name}_scale"}


def test_tensors_that_transformers_does_not_build_are_carried_through_a_resume(pairs, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    extra = {"mtp.fc.weight": torch.randn(4, 8)}
    save_file(load_file(base / "model.safetensors") | extra, base / "model.safetensors")
    run = shoestring.train(base, pairs, out=tmp_path / "run", keep=1, save_every=1, **QUICK).run
    shutil.rmtree(base)
    shoestring.resume(run, steps=4)
    result = shoestring.export(run, tmp_path / "export").folder
    file = read_json(result / "model.safetensors.index.json")["weight_map"]["mtp.fc.weight"]
    assert torch.equal(load_file(result / file)["mtp.fc.weight"], extra["mtp.fc.weight"])


def test_an_image_text_model_is_tuned_exported_and_chats(pairs, tmp_path):
    tower = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("mistral3", text_config=tiny_config("mistral").to_dict(), vision_config=tower)
    base = tmp_path / "base"
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    tiny_tokenizer(chat_template=None).save_pretrained(base)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))  # only its processor has one
    (base / "preprocessor_config.json").write_text('{"do_resize": true}')
    run = shoestring.train(base, pairs, out=tmp_path / "run", add_tokens=["<new>"], keep=0, **QUICK).run
    result = shoestring.export(run, tmp_path / "export").folder

    model, tokenizer = AutoModelForImageTextToText.from_pretrained(result), AutoTokenizer.from_pretrained(result)
    expected = read_json(base / "config.json")
    expected["text_config"]["vocab_size"] = len(model.get_input_embeddings().weight)
    assert read_json(result / "config.json") == expected
    assert (result / "preprocessor_config.json").read_text() == '{"do_resize": true}'
    assert load_file(result / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert tokenizer.chat_template == CHATML
    assert "AutoModelForImageTextToText" in (result / "README.md").read_text()

    turns = [{"role": "user", "content": "Tea?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    padding_rows = list(range(len(tokenizer), expected["text_config"]["vocab_size"]))
    written = model.generate(**prompt, max_new_tokens=4, suppress_tokens=padding_rows)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert shoestring.chat(result, ["Tea?"], max_tokens=4, temperature=0, echo=False) == [tokenizer.decode(written)]
