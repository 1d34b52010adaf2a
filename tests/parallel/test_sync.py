import shutil

import oracle
import pytest
import torch
from ranks import exchange_random_steps, on_workers, resume_on, train_on
from runs import SEQ_LEN, adamw, assert_matches, assert_same, column, examples_by_step, saved_steps, weights

from shoestring.config import Config
from shoestring.distributed.compressed_sync import Codec, SyncMethod

FIVE_ROWS = {"batch_tokens": 5 * SEQ_LEN}


@pytest.mark.parametrize("seed", range(12))
def test_codecs_keep_the_largest_values_within_half_a_step(seed):
    generator = torch.Generator().manual_seed(seed)
    length, bits, top_share = (
        int(torch.randint(1, 700, (), generator=generator)),
        (2, 4, 8, 32)[seed % 4],
        (1.0, 0.2, 0.5)[seed % 3],
    )
    rows, codec = torch.randn(3, length, generator=generator), Codec(top_share, bits)
    message = codec.encode(rows)
    assert (message.dtype, message.shape) == (torch.uint8, (3, codec.message_bytes(length)))
    threshold = rows.abs().sort(descending=True).values[:, [int(-(-length * top_share // 1)) - 1]]
    kept, decoded = rows.abs() >= threshold, codec.decode(message, length)
    assert not decoded[~kept].any()
    half_step = 0 if bits == 32 else rows.abs().max() * (0.5 / (2 ** (bits - 1) - 1) + 2**-8)  # the scale is bf16
    assert (decoded - rows)[kept].abs().max() <= half_step


def test_one_bit_is_the_sign_times_the_groups_mean_size():
    rows = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    sizes = torch.cat([part.abs().mean(1, keepdim=True).expand_as(part) for part in rows.split(128, 1)], 1)
    torch.testing.assert_close(
        Codec(1, 1).decode(Codec(1, 1).encode(rows), 200), rows.sign() * sizes.bfloat16().float()
    )


@pytest.mark.parametrize(("sync", "bits"), [("cocktail", 0.1825), ("trickle", 0.0804)])
def test_messages_take_the_stated_bits_a_parameter(sync, bits):
    method = SyncMethod.of(Config.load(sync=sync).syncing)
    assert 8 * method.codec.encode(torch.ones(1, 64000)).nbytes / 64000 / method.stride == pytest.approx(bits, rel=1e-3)


@pytest.mark.parametrize("codec", [Codec(0.2, 4), Codec(1, 1), Codec(1, 32)])
def test_the_exchange_loses_nothing(codec):
    stride = 1 if codec.bits == 32 else 3
    results = on_workers(3, exchange_random_steps, SyncMethod(stride, codec, gain=1.0))
    own, stepped, shared, residuals = ([torch.from_numpy(each) for each in part] for part in zip(*results, strict=True))
    assert all(torch.equal(each, shared[0]) for each in shared)
    residual, mean = torch.cat(residuals, dim=1).T.flatten()[:1001], torch.stack(stepped).mean(0)
    torch.testing.assert_close(torch.stack(own).mean(0) + residual, mean, rtol=0, atol=1e-5)
    if codec.bits == 32:
        torch.testing.assert_close(own, [mean] * 3, rtol=0, atol=1e-5)


def test_local_replicas_train_apart_and_end_as_their_mean(tied, chats, tmp_path):
    on_workers(2, train_on, tied, chats, tmp_path / "run", sync="local")
    halves = [
        oracle.train(tied, [step[half] for step in examples_by_step(tied, chats)], adamw)[2].state_dict()
        for half in (slice(2), slice(2, 4))
    ]
    mean = {name: (halves[0][name] + halves[1][name]) / 2 for name in halves[0]}
    torch.testing.assert_close(oracle.load(tmp_path / "run" / "model").state_dict(), mean, rtol=0, atol=2e-6)
    assert max(column(tmp_path / "run", "sent_bytes")) < 200  # only the loss


@pytest.mark.parametrize(("count", "layout"), [(2, {"offload": "host"}), (4, {"pipeline_stages": 2})])
def test_with_no_compression_the_exchange_is_weight_averaging(tied, chats, tmp_path, count, layout):
    plain = {"sync": "cocktail", "sync_stride": 1, "sync_top": 1, "sync_bits": 32, "clip": 0}
    on_workers(count, train_on, tied, chats, tmp_path / "run", **plain, **layout)
    replicas = [oracle.load(tied) for _ in range(2)]
    optimizers = list(map(adamw, replicas))

    def average():
        for first, second in zip(*(replica.parameters() for replica in replicas), strict=True):
            first.data, second.data = (first.data + second.data) / 2, (first.data + second.data) / 2

    for step in examples_by_step(tied, chats):
        for replica, examples in zip(replicas, (step[:2], step[2:]), strict=True):
            oracle.mean_loss(replica, examples).backward()
        average()  # after the gradient, which is taken while the messages travel
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    average()
    torch.testing.assert_close(
        oracle.load(tmp_path / "run" / "model").state_dict(), replicas[0].state_dict(), rtol=0, atol=2e-6
    )


def test_the_warm_up_is_exact(tied, eleven, tmp_path):
    on_workers(2, train_on, tied, eleven, tmp_path / "run", sync="trickle", sync_warmup=3, **FIVE_ROWS)
    assert_matches(tmp_path / "run", oracle.train(tied, examples_by_step(tied, eleven, 5), adamw))


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, {"sync": "local"}),
        (2, {"sync": "cocktail", "sync_warmup": 2, "offload": "disk"}),
        (4, {"sync": "trickle", "precision": "compact", "pipeline_stages": 2}),
    ],
)
def test_resume_is_exact_on_the_same_workers_and_starts_from_the_mean_on_others(
    tied, eleven, tmp_path, count, settings
):
    settings = settings | FIVE_ROWS | {"keep": 1, "save_every": 2}
    on_workers(count, train_on, tied, eleven, tmp_path / "whole", steps=9, **settings)
    on_workers(count, train_on, tied, eleven, tmp_path / "same", steps=5, **settings)
    other, mean = shutil.copytree(tmp_path / "same", tmp_path / "other"), weights(tmp_path / "same")
    saved = oracle.load(other / "checkpoints" / "step-00000005").state_dict()
    assert all(torch.equal(saved[name], tensor.float()) for name, tensor in mean.items())
    assert "mean" not in on_workers(count, resume_on, tmp_path / "same", steps=9)[0]
    assert_same(tmp_path / "same", tmp_path / "whole")
    assert saved_steps(tmp_path / "same") == [9] and len(list(tmp_path.glob("same/replicas/*/*"))) == count
    expected = oracle.mean_loss(oracle.load(other / "model"), examples_by_step(tied, eleven, 5)[2]).item()
    assert "replicas' mean" in on_workers(3, resume_on, other, steps=9, pipeline_stages=1)[0]
    assert column(other, "loss")[5] == pytest.approx(expected, rel=1e-5)
