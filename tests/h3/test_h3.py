import json
import math
import random

import oracle
import pytest
import runs
import torch
import torch.nn.functional as F
from tiny import VOCABULARY, tiny_tokenizer

import shoestring
from shoestring import UserError
from shoestring.config.settings import ModelConfig
from shoestring.modeling.build import meta_model
from shoestring.modeling.load import load_model
from shoestring.modeling.resolve import find_model, probe_model
from shoestring.models.h3 import Diagonal, H3Config, H3ForCausalLM, Shift

WIDTH, DEPTH, HEADS, ATTENDS = 16, 3, 2, 1
SIZE = f"h3:width={WIDTH},layers={DEPTH},heads={HEADS},attention={ATTENDS}"
IDS = torch.randint(3, VOCABULARY, (2, 70), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(scope="module")
def h3(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS, "vocab_size": VOCABULARY}
    config = H3Config(**sizes, attention_layers=[ATTENDS], embedding_dropout=0.0, bos_token_id=None, eos_token_id=0)
    model = H3ForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)  # as it starts, the mixers add almost nothing
            if name.endswith("A_imag"):  # which reaches 97, where fp32's last bit is more than the oracle allows
                weight.div_(16)
    model.save_pretrained(folder := tmp_path_factory.mktemp("h3"))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def direct_sum(signal, taps, skip):
    """In double precision. `taps` is (channels, lags)."""
    lags = range(min(taps.shape[1], signal.shape[-1]))
    return skip[:, None] * signal + sum(taps[:, lag, None] * F.pad(signal, (lag, -lag)) for lag in lags)


def shift_taps(B, C):
    return torch.stack([(B[:, : 64 - lag] * C[:, lag:]).sum(-1) for lag in range(64)], -1)


def diagonal_taps(log_dt, inv_A_real, A_imag, B, C, length):
    dt, A = log_dt.exp()[:, None], -inv_A_real.exp() + 1j * A_imag
    B, C = (pairs[..., 0] + 1j * pairs[..., 1] for pairs in (B, C))
    Ad, Bd = (1 + dt * A / 2) / (1 - dt * A / 2), dt * B / (1 - dt * A / 2)
    return torch.stack([2 * (C * Bd * Ad**lag).sum(-1).real for lag in range(length)], -1)


@pytest.mark.parametrize("length", [1, 7, 64, 300])
@pytest.mark.parametrize("kind", [Shift, Diagonal])
@torch.no_grad()
def test_the_fft_the_recurrence_and_a_direct_sum_agree(kind, length):
    torch.manual_seed(0)
    ssm, signal = kind(3, 64), torch.randn(2, 3, length)
    ssm.reset_parameters()
    ssm.B.add_(torch.randn_like(ssm.B), alpha=0.3)
    own = {name: weight.double().view(3, -1) for name, weight in ssm.named_parameters()}
    if kind is Shift:
        taps, state = shift_taps(own["B"], own["C"]), torch.zeros(2, 3, 64)
    else:
        pairs, state = (own[name].view(3, 32, 2) for name in "BC"), torch.zeros(2, 3, 32)
        taps = diagonal_taps(own["log_dt"][:, 0], own["inv_A_real"], own["A_imag"], *pairs, length)
    expected, stepped = direct_sum(signal.double(), taps, own["skip"][:, 0]).float(), []
    for value in signal.unbind(-1):
        output, state = ssm.step(value, state)
        stepped.append(output)
    for found, wanted in (
        (ssm(signal), expected),
        (torch.stack(stepped, -1), expected),
        (ssm.state_after(signal), state),
    ):
        assert (found - wanted).norm() < 2e-5 * wanted.norm()


def published_tensors():
    torch.manual_seed(1)
    shapes = {"embeddings.word_embeddings.weight": (264, WIDTH), "ln_f.weight": (WIDTH,), "ln_f.bias": (WIDTH,)}
    ssm = {"ssm_k_D": (WIDTH,), "D": (WIDTH,), "ssm_k_kernel.kernel.B": (WIDTH, 64)}
    ssm |= {"ssm_k_kernel.kernel.C": (1, WIDTH, 64), "kernel.kernel.log_dt": (WIDTH,)}
    ssm |= {"kernel.kernel.B": (WIDTH, 32, 2), "kernel.kernel.C": (1, WIDTH, 32, 2)}
    ssm |= {"kernel.kernel.inv_A_real": (WIDTH, 32), "kernel.kernel.A_imag": (WIDTH, 32)}
    for index in range(DEPTH):
        parts = {"norm1": (WIDTH,), "norm2": (WIDTH,), "mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
        if index == ATTENDS:
            parts |= {"mixer.Wqkv": (3 * WIDTH, WIDTH), "mixer.out_proj": (WIDTH, WIDTH)}
        else:
            parts |= {f"mixer.{name}": (WIDTH, WIDTH) for name in ("q_proj", "k_proj", "v_proj", "output_linear")}
            shapes |= {f"layers.{index}.mixer.{name}": shape for name, shape in ssm.items()}
        for name, shape in parts.items():
            shapes |= {f"layers.{index}.{name}.weight": shape, f"layers.{index}.{name}.bias": shape[:1]}
    tensors = {f"backbone.{name}": 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    return tensors | {"lm_head.weight": tensors["backbone.embeddings.word_embeddings.weight"]}


def published_logits(tensors, ids):
    """The paper's model, read straight from the published names, with no FFT."""
    w = {name.removeprefix("backbone."): tensor.double() for name, tensor in tensors.items()}

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])

    x, length = w["embeddings.word_embeddings.weight"][ids], ids.shape[1]
    for index in range(DEPTH):
        at, m = f"layers.{index}", f"layers.{index}.mixer"
        u = norm(f"{at}.norm1", x)
        if index == ATTENDS:
            q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in linear(f"{m}.Wqkv", u).chunk(3, -1))
            scores = q @ k.mT / math.sqrt(WIDTH // HEADS) + torch.full((length, length), -math.inf).triu(1)
            x = x + linear(f"{m}.out_proj", (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        else:
            q, k, v = (linear(f"{m}.{name}_proj", u).mT for name in "qkv")
            taps = shift_taps(w[f"{m}.ssm_k_kernel.kernel.B"], w[f"{m}.ssm_k_kernel.kernel.C"][0])
            *parts, C = (w[f"{m}.kernel.kernel.{name}"] for name in ("log_dt", "inv_A_real", "A_imag", "B", "C"))
            z = direct_sum(k, taps, w[f"{m}.ssm_k_D"]) * v
            y = direct_sum(z, diagonal_taps(*parts, C[0], length), w[f"{m}.D"])
            x = x + linear(f"{m}.output_linear", (q * y).mT)
        x = x + linear(f"{at}.mlp.fc2", F.gelu(linear(f"{at}.mlp.fc1", norm(f"{at}.norm2", x)), approximate="tanh"))
    return (norm("ln_f", x) @ w["lm_head.weight"].T).float()


def as_old_lightning(tensors):
    moved = {"layers.0.norm1": "ln_0", "ln_f": f"layers.{DEPTH - 1}.norm2"}
    moved |= {f"layers.{index}.norm2": f"layers.{index}.norm1" for index in range(DEPTH)}
    moved |= {f"layers.{index}.norm1": f"layers.{index - 1}.norm2" for index in range(1, DEPTH)}
    old = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.removeprefix("backbone.").rpartition(".")
        old["model." + (f"backbone.{moved[module]}.{leaf}" if module in moved else name)] = tensor
    return {"state_dict": old | {"train_metrics.count": torch.zeros(())}, "epoch": 3}


@pytest.mark.parametrize("wrap", [dict, as_old_lightning])
def test_a_checkpoint_in_the_published_layout_loads(wrap, tokenizer, tmp_path):
    torch.save(wrap(tensors := published_tensors()), tmp_path / "model.pt")
    model = tmp_path if wrap is dict else tmp_path / "model.pt"
    shoestring.export(model, tmp_path / "out", architecture=SIZE, tokenizer=tokenizer)
    with torch.no_grad():
        torch.testing.assert_close(
            oracle.load(tmp_path / "out")(IDS).logits, published_logits(tensors, IDS), rtol=0, atol=2e-5
        )


def test_what_a_checkpoint_does_not_say_is_never_guessed(tokenizer, tmp_path):
    tensors = published_tensors() | {"backbone.layers.1.mixer.rotary_emb.scale": torch.ones(4)}
    torch.save(tensors, tmp_path / "model.pt")
    with pytest.raises(UserError, match=f"--architecture h3:width={WIDTH},layers={DEPTH},heads=N,attention=1"):
        find_model(str(tmp_path), ModelConfig())
    with pytest.raises(UserError, match=r"no place for.*rotary"):
        shoestring.export(tmp_path, tmp_path / "out", architecture=SIZE, tokenizer=tokenizer)


def test_a_published_size_is_known_by_its_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr("shoestring.modeling.hub.commit_of", lambda *_: None)
    names = [f"layers.{index}.mlp.fc1.weight" for index in range(12)]
    names += ["layers.6.mixer.Wqkv.weight", "layers.0.mixer.kernel.kernel.B"]
    tensors = dict.fromkeys(names, torch.zeros(1)) | {
        "embeddings.word_embeddings.weight": torch.zeros(1).expand(50264, 768)
    }
    torch.save({f"backbone.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.pt")
    configs = [find_model(name, ModelConfig()).config for name in (str(tmp_path), "danfu09/H3-125M")]
    assert configs[0] == configs[1] and configs[0].num_attention_heads == 12


@pytest.mark.parametrize(
    ("name", "parameters"), [("h3-125m", 125e6), ("H3-355M", 355e6), ("h3-1.3b", 1.3e9), ("h3-2.7b", 2.7e9)]
)
def test_sizes_have_short_names(name, parameters):
    config = find_model(name, ModelConfig(from_scratch=True)).config
    assert meta_model(config).num_parameters() == pytest.approx(parameters, rel=0.03)


@pytest.mark.parametrize(
    ("name", "from_scratch", "message"),
    [
        ("h3-125m", False, "--from-scratch"),
        ("h3-7b", True, "h3-355m"),
        ("h3:width=8,layers=2,heads=2,attention=2", True, "0 to 1"),
    ],
)
def test_a_wrong_size_is_explained(name, from_scratch, message):
    with pytest.raises(UserError, match=message):
        shoestring.plan(name, from_scratch=from_scratch)


def test_it_starts_as_published_and_splits_but_does_not_pack(tokenizer):
    source = find_model(SIZE, ModelConfig(from_scratch=True, tokenizer=tokenizer))
    structure, block = probe_model(source), load_model(source, torch.bfloat16).layers[0]
    assert (structure.layerwise, structure.supports_packing) == (True, False)
    shift, diagonal = block.mixer.shift, block.mixer.diagonal
    assert shift.B.view(WIDTH, 64).tolist() == [[1] + [0] * 63] * WIDTH and 0.1 < shift.C.abs().max() <= 1 / 8
    torch.testing.assert_close(diagonal.A_imag.data, (math.pi * torch.arange(32)).repeat(WIDTH))
    assert diagonal.B.tolist() == [1, 0] * 32 * WIDTH and (diagonal.inv_A_real.exp() - 0.5).abs().max() < 1e-6
    assert 0.001 <= diagonal.log_dt.exp().min() < diagonal.log_dt.exp().max() <= 0.1
    assert [block.mlp[name].weight.std().item() for name in ("fc1", "fc2")] == pytest.approx(
        [0.02, 0.02 / 6**0.5], rel=0.1
    )


def test_training_matches_plain_torch_and_decay_spares_the_state_space_models(h3, chats, tmp_path):
    run = runs.train(h3, chats, tmp_path / "run", weight_decay=0.5, clip_by="model")
    steps = runs.examples_by_step(h3, chats)
    runs.assert_matches(
        run, oracle.train(h3, steps, lambda model: runs.adamw(model, weight_decay=0.5), clip_by="model")
    )
    assert all(weight.ndim == 1 for name, weight in runs.weights(run).items() if "shift" in name or "diagonal" in name)


@pytest.mark.parametrize("compute", ["fp32", "bf16"])
def test_compact_keeps_the_state_space_models_in_fp32_offloaded_and_resumed(compute, tokenizer, chats, tmp_path):
    settings = {"from_scratch": True, "tokenizer": tokenizer, "precision": "compact", "compute": compute, "keep": 1}
    plain = runs.train(SIZE, chats, tmp_path / "plain", offload="none", steps=2, **settings)
    offloaded = runs.train(SIZE, chats, tmp_path / "offloaded", offload="host", recompute="on", steps=1, **settings)
    shoestring.resume(offloaded, steps=2)
    runs.assert_same(offloaded, plain)
    for name, weight in runs.weights(offloaded).items():
        assert weight.dtype == (torch.float32 if "shift" in name or "diagonal" in name else torch.bfloat16)


def test_recurrent_decoding_equals_the_convolution(h3):
    model, real = oracle.load(h3), torch.ones_like(IDS)
    real[1, :9] = 0
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0, "return_dict_in_generate": True}
    seen = []
    with model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1])):
        written = model.generate(IDS, attention_mask=real, output_logits=True, **options)
    assert seen == [70] + [1] * 7
    for row, start in enumerate((0, 9)):
        whole = model(written.sequences[row : row + 1, start:-1]).logits[0, -8:]
        torch.testing.assert_close(torch.stack(written.logits)[:, row], whole, rtol=0, atol=1e-5)
    beams = [model.generate(IDS[:1, :5], num_beams=2, use_cache=cached, **options) for cached in (True, False)]
    assert torch.equal(beams[0].sequences, beams[1].sequences)


def test_a_config_cannot_bring_code_along(h3, tmp_path):
    config = json.loads((h3 / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('the code ran')")
    assert type(meta_model(find_model(str(tmp_path), ModelConfig()).config)) is H3ForCausalLM


def test_it_learns_associative_recall_with_no_attention(tokenizer, tmp_path):
    """Each prompt pairs three letters with digits at random and asks for one, so its answer cannot be memorized."""
    rng, cases = random.Random(0), {}
    while len(cases) < 3200:
        pairs = dict(zip(rng.sample("abcd", 3), rng.sample("012345", 3), strict=True))
        asked = rng.choice(list(pairs))
        cases["".join(map("".join, pairs.items())) + asked] = pairs[asked]
    cases = list(cases.items())
    data, unseen = (
        runs.write_pairs(tmp_path / "a.jsonl", cases[:3000]),
        runs.write_pairs(tmp_path / "b.jsonl", cases[3000:]),
    )
    settings = {"from_scratch": True, "tokenizer": tokenizer, "chat_template": "plain", "seq_len": 9, "warmup": 10}
    settings |= {"batch_tokens": 9 * 64, "lr": 2e-2, "beta2": 0.95, "eps": 1e-8, "shuffle": True}
    # The loss sits on a plateau and then drops, at a step that rounding can move.
    settings |= {"steps": 2000, "holdout": 0.04, "eval_every": 25, "stop_at_loss": 0.01}
    run = runs.train("h3:width=32,layers=1,heads=1", data, tmp_path / "run", **settings)
    accuracy = 2 * shoestring.eval(run, unseen).accuracy - 1  # half of the scored tokens are the easy end of the reply
    assert accuracy > 0.95  # a digit of the prompt at random gives a third
    assert [shoestring.generate(run, ask, temperature=0) for ask, _ in cases[-2:]] == [reply for _, reply in cases[-2:]]


def test_a_bf16_export_leaves_the_state_space_models_as_they_are(h3, tmp_path):
    shoestring.export(h3, tmp_path / "model", dtype="bf16")
    before, after = oracle.load(h3).state_dict(), runs.weights(tmp_path)
    assert after["layers.0.mixer.q_proj.weight"].dtype == torch.bfloat16
    assert all(torch.equal(after[name], before[name]) for name in after if "shift" in name or "diagonal" in name)
