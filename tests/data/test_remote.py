import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shoestring import UserError
from shoestring.data import resolve


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server of `pages`, standing in for a web site and for an IPFS gateway."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in site.pages else 404)
            self.send_header("Content-Length", len(site.pages.get(self.path, b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(site.pages.get(self.path, b""))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SHOESTRING_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.pages, site.url = {}, f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_url_is_read_and_never_stale(learned, server):
    url = f"{server.url}/a.jsonl?download=1"
    for text in ("one", "two"):
        server.pages["/a.jsonl?download=1"] = json.dumps({"text": text}).encode()
        assert learned(url) == [f"{text}<eos>"]
    with pytest.raises(UserError, match=r"Cannot find http.*missing\.txt"):
        learned(f"{server.url}/missing.txt")


def test_folders_and_globs_of_other_file_systems(learned, tmp_path):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("notes/b.md", "notes/a.md", "notes/.c.md", "d.txt"):
            archive.writestr(name, name)
    expected = ["notes/a.md<eos>", "notes/b.md<eos>"]
    assert learned(f"zip://notes::{tmp_path}/a.zip") == learned(f"zip://notes/[ab].md::{tmp_path}/a.zip") == expected


def test_ipfs_files_and_folders(learned, server):
    server.pages["/ipfs/QmOneFile?format=tar"] = tar({"QmOneFile": b"words"})
    server.pages["/ipfs/QmAFolder?format=tar"] = tar({"QmAFolder/b.jsonl": b'{"text": "b"}', "QmAFolder/a.md": b"a"})
    assert learned("ipfs://QmOneFile", "ipfs://QmAFolder", ipfs_gateway=server.url) == [
        "words<eos>",
        "a<eos>",
        "b<eos>",
    ]
    server.pages.clear()
    assert learned("ipfs://QmOneFile", ipfs_gateway=server.url) == ["words<eos>"]
    with pytest.raises(UserError, match="404"):
        learned("ipfs://QmMissing", ipfs_gateway=server.url)


def test_a_bittensor_corpus_is_sampled_from_every_subset_up_to_the_limit(load, server):
    subsets = {}
    for subset in "AB":
        pieces = [{"Name": f"{index}.txt", "Hash": f"QmPiece{subset}{index}", "Size": 300_000} for index in range(3)]
        subsets[f"QmCorpus/{subset}.txt"] = json.dumps(pieces).encode()
        server.pages |= {f"/ipfs/{piece['Hash']}": b"words" for piece in pieces}
    server.pages["/ipfs/QmCorpus?format=tar"] = tar(subsets)
    corpus = load("ipfs://QmCorpus", ipfs_gateway=server.url, ipfs_limit="1MiB")
    assert [place for place, _, _ in corpus.examples()] == [f"ipfs://QmPiece{end}" for end in ("A0", "B0", "A1")]
    assert "3 of 6 pieces" in "\n".join(corpus.summary())


def test_ipfs_refuses_too_much_and_never_picks_a_gateway(load, server, monkeypatch, tmp_path):
    server.pages["/ipfs/QmTooLarge?format=tar"] = tar({"QmTooLarge": bytes(2**20)})
    with pytest.raises(UserError, match="--ipfs-limit"):
        load("ipfs://QmTooLarge", ipfs_gateway=server.url, ipfs_limit="1MiB")
    monkeypatch.delenv("IPFS_GATEWAY", raising=False)
    monkeypatch.setenv("IPFS_PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs a gateway"):
        load("ipfs://QmTooLarge")


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: a.csv}
  - {split: validation, path: b.csv}
  - {split: test, path: c.csv}
- config_name: other
  data_files: d.csv
---
"""


def test_a_dataset_folder_with_configs_and_splits(load, learned, write, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_HUB_OFFLINE", True)
    write("set/README.md", CARD)
    for name, cell in zip("abcd", ("007", "NA", "tested", "other"), strict=True):
        write(f"set/{name}.csv", f"text\n{cell}\n")
    assert learned("set:small") == ["007<eos>", "NA<eos>"]
    assert load("set:small").held_out("eval", True)["set:small"].tokens == 3
    assert load("set:small", test_holdout=0.1).held_out("test", True)["set:small"].tokens == 7
    assert learned("set:other", "set:small:test") == ["other<eos>", "tested<eos>"]
    with pytest.raises(UserError, match=r"small.*other.*set:CONFIG"):
        load("set")


def test_a_saved_dataset(learned):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert learned("saved") == ["train<eos>", "validation<eos>"]


def test_files_named_for_splits_are_not_trained_on(load, write):
    for name in ("train", "valid", "test"):
        write(f"set/{name}.jsonl", [{"text": name}])
    corpus = load("set")
    assert (corpus.train_tokens, corpus.held_out("eval", True)["set"].tokens) == (6, 6)


@pytest.mark.parametrize("name", ["missing.txt", "missing", "private/plans.csv", "notes/missing", "./a/b", "*.md"])
def test_a_mistyped_path_is_not_sent_to_the_hub(load, write, monkeypatch, name):
    write("notes/a.md", "words")
    monkeypatch.setattr(resolve, "dataset_source", None)
    with pytest.raises(UserError, match="Cannot find"):
        load(name)
    assert resolve.is_dataset("owner/name:config")


def test_a_download_goes_through_the_users_proxy_and_may_take_any_time(learned, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    url = f"{server.url}/a.txt"
    server.pages[url] = b"words"  # only a proxy is asked for the whole address
    assert learned(url) == ["words<eos>"]
    assert resolve._open(url)[0].client_kwargs["timeout"].total is None
