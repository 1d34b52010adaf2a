import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import shoestring
from shoestring import ShoestringError, UserError, exporting


def weights(folder):
    return load_file(folder / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_plain_transformers_gives_the_taught_reply_and_stops(taught, lesson, tmp_path):
    folder = shoestring.export(taught, tmp_path).folder
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(lesson[:1], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == lesson[1]["content"] + "<|im_end|>"
    torch.testing.assert_close(weights(folder), weights(taught / "model"), rtol=0, atol=0)
    assert model.dtype == torch.float32
    assert huggingface_hub.ModelCard.load(folder / "README.md").data.pipeline_tag == "text-generation"
    for name, content in contents(folder).items():
        assert b"private-" not in content and bytes(taught.parent) not in content, name
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_the_best_weights_are_those_of_the_best_checkpoint(llama, tmp_path):
    for name, text in (("train.txt", "ab" * 20), ("eval.txt", "ab xyz")):
        (tmp_path / name).write_text(text)
    settings = {"eval_data": tmp_path / "eval.txt", "eval_every": 2, "steps": 8, "lr": 0.05, "precision": "exact"}
    run = shoestring.train(llama, tmp_path / "train.txt", out=tmp_path / "run", compute="fp32", **settings).run
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [line["eval_loss"] for line in lines if "eval_loss" in line and line["step"]]
    folder = shoestring.export(run, tmp_path / "best", checkpoint="best").folder
    ids = AutoTokenizer.from_pretrained(folder)("ab xyz<eos>", return_tensors="pt")["input_ids"]
    assert min(losses) < losses[-1] - 0.01
    assert AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item() == pytest.approx(min(losses), 1e-5)


@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "mixtral"])
def test_bf16_keeps_small_updates_on_average(family, tmp_path):
    base = save_tiny_model(tmp_path / "base", family, lambda model: [p.fill_(0.999) for p in model.parameters()])
    rounded = weights(shoestring.export(base, tmp_path / "small", dtype="bf16").folder)
    values = torch.cat([tensor.flatten() for tensor in rounded.values()])
    assert rounded.keys() == weights(base).keys() and values.dtype == torch.bfloat16
    assert values.double().mean().item() == pytest.approx(0.999, abs=2e-4)  # to nearest, it would be 1


def test_nothing_is_overwritten(llama, tmp_path):
    (tmp_path / ".notes").write_text("mine")
    for target in (tmp_path, tmp_path / ".notes"):
        with pytest.raises(UserError, match="already holds something"):
            shoestring.export(llama, target)
    assert contents(tmp_path) == {".notes": b"mine"}


def test_a_failed_or_wrong_export_leaves_nothing(llama, tmp_path, monkeypatch):
    write = exporting.write_shards

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    def lossy(folder, model, shards, *rest):
        write(folder, model, [{name: tensor for name, tensor in next(shards).items() if "lm_head" not in name}], *rest)

    for writer, message in ((full_disk, "No space left"), (lossy, "another lm_head.weight")):
        monkeypatch.setattr(exporting, "write_shards", writer)
        with pytest.raises(ShoestringError, match=message):
            shoestring.export(llama, tmp_path / "out")
        assert not list(tmp_path.iterdir())


class StandIn(BaseHTTPRequestHandler):
    """The few routes of the Hub that a push takes, for the one repository me/tea."""

    def do_GET(self):
        hub = self.server.hub
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
        self.answer(200, listing if "/tree/" in self.path else {"id": "me/tea", "private": hub.private})

    def do_POST(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers["Content-Length"]))
        url, status, content = f"{hub.url}/me/tea", 200, {}
        if self.path.endswith("/create"):
            asked = json.loads(body)
            status, content = 200 if hub.private is None else 409, {"url": url}
            if hub.private is None:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            content = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
        elif "/commit/" in self.path and hub.refuses:
            status = 403
        elif "/commit/" in self.path:
            content = {"commitUrl": f"{url}/commit/1", "commitOid": "1"}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
        self.answer(status, content)

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        self.server.hub.requests += 1


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    url = f"http://127.0.0.1:{server.server_port}"
    server.hub = SimpleNamespace(url=url, private=None, files={}, refuses=False, requests=0)
    look_up = socket.getaddrinfo

    def only_the_stand_in(host, port, *rest, **options):
        assert (host, port) == server.server_address
        return look_up(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    # These stand for HF_ENDPOINT and its kin, which are read on import.
    for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_stand_in")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server.hub
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_a_push_is_asked_for_and_private(taught, hub, tmp_path):
    shoestring.export(taught, tmp_path / "local")
    assert not hub.requests
    result = shoestring.export(taught, tmp_path / "pushed", push="me/tea")
    assert (hub.private, hub.files, result.url) == (True, contents(result.folder), f"{hub.url}/me/tea")


def test_a_public_repository_gets_nothing_unless_that_is_asked(taught, hub, tmp_path):
    hub.private, hub.files = False, {"model-00001-of-00002.safetensors": b"old", "LICENSE": b"kept"}
    hub.files["added_tokens.json"] = b"of an older tokenizer"
    with pytest.raises(UserError, match="is public"):
        shoestring.export(taught, tmp_path, push="me/tea")
    assert len(hub.files) == 3 and not contents(tmp_path)
    shoestring.export(taught, tmp_path, push="me/tea", public=True)
    assert hub.files == contents(tmp_path) | {"LICENSE": b"kept"}


def test_a_failed_push_keeps_the_folder(taught, hub, tmp_path):
    hub.refuses = True
    with pytest.raises(ShoestringError, match="hf upload me/tea"):
        shoestring.export(taught, tmp_path, push="me/tea")
    assert "model.safetensors" in contents(tmp_path)
