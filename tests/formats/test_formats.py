import gc
import io
import json
import os
import tarfile

import oracle
import pytest
import runs
import torch
from tiny import save_tiny_model

import shoestring
from shoestring import UserError
from shoestring.config.settings import ModelConfig
from shoestring.contrib import legacy_checkpoints
from shoestring.modeling.build import meta_model
from shoestring.modeling.resolve import find_model


@pytest.fixture(scope="module")
def gptj(tmp_path_factory):
    def scatter(model):  # or all norms and all biases would be alike
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)

    return save_tiny_model(tmp_path_factory.mktemp("gptj"), "gptj", scatter)


@pytest.fixture
def old_split(gptj, tmp_path):
    """As the community wrote GPT-J: GPT-Neo's names, fp16, paths of another machine, and no config."""
    tensors = {}
    for name, tensor in oracle.load(gptj).half().state_dict().items():
        for new, old in {".attn.": ".attn.attention.", ".fc_in.": ".c_fc.", ".fc_out.": ".c_proj."}.items():
            name = name.replace(new, old)
        tensors[name] = tensor
    for buffer in ("bias", "masked_bias", "scale_attn", "sin", "cos"):
        tensors[f"transformer.h.1.attn.attention.{buffer}"] = torch.ones(3)
    (folder := tmp_path / "j6b_ckpt").mkdir()
    for number, tensor in enumerate(tensors.values()):
        torch.save(tensor, folder / f"b{number}.pt", _use_new_zipfile_serialization=number % 2)
    torch.save({name: f"/content/j6b_ckpt/b{number}.pt" for number, name in enumerate(tensors)}, folder / "m.pt")
    return folder


def archive(folder, ending=".tar", extra=None):
    with tarfile.open(path := folder.with_name(folder.name + ending), "w" if ending == ".tar" else "w:gz") as tar:
        tar.add(folder, folder.name)
        if extra:
            tar.addfile(extra, io.BytesIO())
    return path


def assert_same_weights(folder, model):
    torch.testing.assert_close(oracle.load(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("ending", ["", ".tar", ".tar.gz"])
@pytest.mark.parametrize("form", ["split", "layers"])
def test_gptj_survives_a_round_trip(form, ending, gptj, tmp_path):
    written = shoestring.export(gptj, tmp_path / form, format=form).folder
    assert not list(written.glob("*.safetensors"))
    shoestring.export(archive(written, ending) if ending else written, tmp_path / "back")
    assert_same_weights(tmp_path / "back", oracle.load(gptj))


@pytest.mark.parametrize(
    ("family", "entering", "leaving"),
    [
        ("gptj", "wte.weight", "ln_f.weight ln_f.bias lm_head.weight lm_head.bias"),
        ("gpt_neox", "embed_in.weight", "final_layer_norm.weight final_layer_norm.bias embed_out.weight"),
        ("qwen2", "embed_tokens.weight", "norm.weight lm_head.weight"),  # tied
        ("mixtral", "embed_tokens.weight", "norm.weight lm_head.weight"),  # published with one tensor an expert
    ],
)
def test_layers_have_the_keys_that_cocktail_reads(family, entering, leaving, tmp_path):
    model = save_tiny_model(tmp_path / "model", family)
    written = shoestring.export(model, tmp_path / "layers", format="layers").folder
    assert set(torch.load(written / "pytorch_embs.pt")) == set(entering.split())
    assert set(torch.load(written / "pytorch_lm_head.pt")) == set(leaving.split())
    assert {"ln_1.weight", "input_layernorm.weight"} & set(torch.load(written / "pytorch_1.pt"))
    shoestring.export(written, tmp_path / "back")
    assert_same_weights(tmp_path / "back", oracle.load(model))


def test_split_in_fp16_is_rounded_without_bias(tmp_path):
    model = save_tiny_model(tmp_path / "model", "gptj", lambda model: model.lm_head.weight.fill_(1 + 2**-12))
    written = shoestring.export(model, tmp_path / "split", format="split", dtype="fp16").folder
    index = torch.load(written / "m.pt")
    assert index == json.loads((written / "summary.json").read_text())
    head = torch.load(written / index["lm_head.weight"])
    assert head.dtype == torch.float16 and head.unique().tolist() == [1, 1 + 2**-10]
    assert head.double().mean().item() - 1 == pytest.approx(2**-12, rel=0.1)


def test_old_names_load_from_a_tar_for_every_command(old_split, gptj, chats, tmp_path):
    tar, expected = archive(old_split), oracle.load(gptj).half().float()
    with pytest.raises(UserError, match="--architecture"):
        shoestring.plan(tar)
    shoestring.export(tar, tmp_path / "hf", architecture=gptj)
    assert_same_weights(tmp_path / "hf", expected)
    for command, given in ((shoestring.eval, chats), (shoestring.generate, "Tea?")):
        options = {"max_tokens": 5, "compute": "fp32"}
        assert command(tar, given, architecture=gptj, **options) == command(tmp_path / "hf", given, **options)
    run = runs.train(tar, chats, tmp_path / "run", architecture=gptj, steps=1, keep=1)
    shoestring.resume(run, steps=3)
    runs.assert_matches(run, oracle.train(tmp_path / "hf", runs.examples_by_step(gptj, chats), runs.adamw))


@pytest.mark.parametrize(("form", "one_file"), [("split", 1), ("layers", 10)])
def test_a_tar_is_read_in_place_one_file_at_a_time(form, one_file, gptj, tmp_path, monkeypatch):
    tar, loaded, load = archive(shoestring.export(gptj, tmp_path / form, format=form).folder), [], torch.load

    def counting(*arguments, **options):
        content = load(*arguments, **options)
        values = content.values() if isinstance(content, dict) else [content]
        loaded.extend(value for value in values if isinstance(value, torch.Tensor) and not value.is_meta)
        return content

    monkeypatch.setattr(legacy_checkpoints.torch, "load", counting)
    source = find_model(str(tar), ModelConfig())
    tensors, scratch = legacy_checkpoints.read(source.files, meta_model(source.config)), source.files.folder
    assert not loaded and not list(scratch.glob("*.pt"))
    assert tensors["transformer.h.1.mlp.fc_in.weight"][...].shape == (128, 32) and len(loaded) == one_file
    del source, tensors
    gc.collect()
    assert not scratch.exists()


@pytest.mark.parametrize("ending", [".tar", ".tar.gz"])
@pytest.mark.parametrize("kind", ["parent", "absolute", "link"])
def test_an_archive_with_a_path_outside_its_folder_is_refused(kind, ending, old_split, gptj, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    outside = tmp_path / "outside.json"
    member = tarfile.TarInfo({"parent": "../../outside.json", "absolute": str(outside), "link": "link.json"}[kind])
    if kind == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(outside)
    with pytest.raises(UserError, match="outside its folder"):
        shoestring.plan(archive(old_split, ending, member), architecture=gptj)
    assert not outside.exists()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["m.pt", "b3.pt", "pytorch_1.pt", "model.pt"])
def test_a_file_that_needs_code_is_refused(name, gptj, tmp_path):
    folder = tmp_path / "model"
    if name != "model.pt":
        shoestring.export(gptj, folder, format="layers" if name.startswith("pytorch") else "split")
    folder.mkdir(exist_ok=True)
    torch.save(MakesFolder(tmp_path / "ran"), folder / name)
    with pytest.raises(UserError, match=rf"{name} .*would run code"):
        shoestring.export(folder, tmp_path / "out")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


def test_damage_and_a_wrong_base_are_named(old_split, gptj, tmp_path):
    def refused(model, message, base=gptj):
        with pytest.raises(UserError, match=message):
            shoestring.export(model, tmp_path / "out", architecture=base)

    refused(old_split, r"no place for: transformer\.h\.1", save_tiny_model(tmp_path / "short", "gptj", n_layer=1))
    tar = archive(old_split)
    tar.write_bytes(tar.read_bytes()[:30_000])
    refused(tar, "not a whole tar")
    (old_split / "b3.pt").write_bytes((old_split / "b3.pt").read_bytes()[:200])
    refused(old_split, r"b3\.pt is damaged")
    (old_split / "b3.pt").unlink()
    refused(old_split, r"no b3\.pt")


@pytest.mark.parametrize("name", ["tf_model.h5", "model.ckpt.index"])
def test_tensorflow_is_not_supported(name, tmp_path):
    (tmp_path / name).touch()
    for model in (tmp_path, tmp_path / name.removesuffix(".index")):
        with pytest.raises(UserError, match="TensorFlow checkpoint, and those are not supported"):
            shoestring.plan(model)


def test_a_head_that_was_trained_apart_from_its_tied_embeddings_is_refused(tmp_path):
    written = shoestring.export(save_tiny_model(tmp_path / "opt", "opt"), tmp_path / "layers", format="layers").folder
    head = torch.load(written / "pytorch_lm_head.pt")
    torch.save(head | {"lm_head.weight": head["lm_head.weight"] + 1}, written / "pytorch_lm_head.pt")
    with pytest.raises(UserError, match="tie_word_embeddings"):
        shoestring.export(written, tmp_path / "out")
