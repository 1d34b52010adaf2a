"""Train on two machines joined by a slow link, in each --sync mode. The machines are two network namespaces.

    sudo python benchmarks/slow_link.py TEXT_FILE

Needs Linux, root and iproute2. Each mode first runs unthrottled at three learning rates. The link is then slowed until
`exact` would take five times as long, and each mode is timed on it. Bytes are the interface's own count
of what the first machine sent. Other flags go to shoestring.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # these exist only inside the two namespaces
SPACES = tuple(f"shoestring-{os.getpid()}-{number}" for number in range(2))
LINK = "link0"
SLOWDOWN = 5


@dataclass
class Run:
    lr: float
    loss: float
    step_seconds: float
    step_bytes: float
    final_bytes: int  # of the average after the last step, by the run's own count
    final_seconds: float


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_machines():
    with ExitStack() as cleanup:
        for space in SPACES:
            ip("netns", "add", space)
            cleanup.callback(ip, "netns", "delete", space)
        ip("link", "add", LINK, "netns", SPACES[0], "type", "veth", "peer", "name", LINK, "netns", SPACES[1])
        for space, address in zip(SPACES, ADDRESSES, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", LINK)
            for device in (LINK, "lo"):
                ip("-n", space, "link", "set", device, "up")
        yield


def throttle(megabits):
    for space in SPACES:
        shaper = f"tbf rate {megabits:.0f}mbit burst 128kb latency 100ms".split()
        ip("netns", "exec", space, "tc", "qdisc", "replace", "dev", LINK, "root", *shaper)


def sent_bytes(process):
    (line,) = (line for line in Path(f"/proc/{process.pid}/net/dev").read_text().splitlines() if f"{LINK}:" in line)
    return int(line.partition(":")[2].split()[8])


def train(options, flags, sync, lr, steps):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        settings = {"sync": sync, "lr": lr, "steps": steps, "eval-every": steps, "interface": LINK, "keep": 0}
        settings |= {"seq-len": options.seq_len, "batch-tokens": options.tokens, "compile": "on"}
        words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
        launch = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2", "OMP_NUM_THREADS": threads}
        machines, log = [], cleanup.enter_context(Path(scratch, "log").open("w+"))
        for rank, space in enumerate(SPACES):  # each has a folder of its own, as with no shared disk
            command = [
                sys.executable,
                "-m",
                "shoestring",
                "train",
                options.model,
                options.data,
                "--out",
                f"{scratch}/{rank}",
            ]
            environment = os.environ | launch | {"RANK": str(rank), "HF_HUB_OFFLINE": "1"}
            process = subprocess.Popen(
                ["ip", "netns", "exec", space, *command, "--no-shard", *words, *flags],
                env=environment,
                stdout=log,
                stderr=log,
            )
            cleanup.callback(process.kill)
            machines.append(process)
        metrics, counts = Path(scratch, "0", "metrics.jsonl"), {}  # by line; the first is an evaluation
        while machines[0].poll() is None:
            lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            if lines not in counts and 2 <= lines <= steps:
                counts[lines] = sent_bytes(machines[0])
            time.sleep(0.02)
        if any(machine.wait() for machine in machines):
            log.seek(0)
            sys.exit(log.read())
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    first, last = min(counts), max(counts)
    average = next((line for line in lines if "average_bytes" in line), {})
    run = Run(
        lr=lr,
        loss=lines[-1]["eval_loss"],
        step_seconds=statistics.mean([line["seconds"] for line in lines if "seconds" in line][1:]),
        step_bytes=(counts[last] - counts[first]) / (last - first),
        final_bytes=average.get("average_bytes", 0),
        final_seconds=average.get("average_seconds", 0),
    )
    print(f"{sync}: from {lines[0]['eval_loss']:.4f}, {run}", file=sys.stderr, flush=True)
    return run


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--modes", nargs="+", default=["trickle", "cocktail", "exact", "local"])
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 3e-5, 1e-4])
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--timed-steps", type=int, default=30, help="to time on the slow link; 0 for none")
    parser.add_argument("--tokens", type=int, default=512, help="in a step")
    parser.add_argument("--seq-len", type=int, default=128)
    options, flags = parser.parse_known_args()
    # The namespaces cannot reach the Hub, so the model is fetched first.
    subprocess.run(
        [sys.executable, "-m", "shoestring", "generate", options.model, "Hello", "--max-tokens", "1"],
        check=True,
        capture_output=True,
    )
    with two_machines():
        best = {
            sync: min(
                (train(options, flags, sync, lr, options.steps) for lr in options.rates), key=lambda run: run.loss
            )
            for sync in options.modes
        }
        print("mode            lr  held-out loss  kB a step")
        for sync, run in best.items():
            print(f"{sync:10}{run.lr:8g}{run.loss:15.4f}{run.step_bytes / 1e3:11,.1f}", flush=True)
        if options.timed_steps:
            time_a_slow_link(options, flags)


def time_a_slow_link(options, flags):
    def timed(sync):
        return train(options, flags, sync, options.rates[0], options.timed_steps)

    fast = {sync: timed(sync) for sync in ("exact", "trickle")}
    megabits = fast["exact"].step_bytes * 8 / 1e6 / ((SLOWDOWN - 0.7) * fast["exact"].step_seconds)
    throttle(megabits)
    print(f"\nmode       s a step unthrottled  at {megabits:.0f} Mbit/s  / exact unthrottled  final average")
    for sync in options.modes:
        run, before = timed(sync), f"{fast[sync].step_seconds:.3f}" if sync in fast else ""
        ratio, final = (
            run.step_seconds / fast["exact"].step_seconds,
            f"{run.final_bytes / 1e6:.0f} MB, {run.final_seconds:.1f} s",
        )
        print(f"{sync:10}{before:>21}{run.step_seconds:15.3f}{ratio:21.2f}  {final}", flush=True)


if __name__ == "__main__":
    main()
