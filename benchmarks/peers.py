"""The peers that speed.py times: the transformers Trainer, alone or driving DeepSpeed's offload.

The DeepSpeed peers need a GPU and `pip install deepspeed liger-kernel`. They get Liger's kernels and no memory cap.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from shoestring.config.sections import Placement
from shoestring.planning.hardware import detect, peak_bytes

LEARNING_RATE = 2e-5


def offloaded(**zero):
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    config |= {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
        "zero_optimization": {"offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True, **zero},
    }
    return {"deepspeed": config, "gradient_checkpointing": True, "use_liger_kernel": True}


PEERS = {
    "trainer": {},  # fp32 weights, mixed precision where the hardware has bf16
    "zero2": offloaded(stage=2, reduce_bucket_size=2e8),
    "zero3-reflow": offloaded(stage=3, reduce_bucket_size=2e8, reflow={}),
}


class Timed(Trainer):
    """Writes a line a step, with the fields of shoestring's metrics."""

    def __init__(self, *args, metrics, device, **kwargs):
        super().__init__(*args, **kwargs)
        self.counts = counts = {}

        class Clock(TrainerCallback):
            def on_step_begin(self, *_, **__):
                counts.update(tokens=0, scored_tokens=0, seconds=-time.perf_counter())

            def on_log(self, *_, logs, **__):  # reading the loss has waited for the device
                if "loss" in logs:
                    counts["seconds"] += time.perf_counter()
                    counts["gpu_bytes"], counts["host_bytes"] = peak_bytes(device)
                    print(json.dumps(counts | {"loss": logs["loss"]}), file=metrics, flush=True)

        self.add_callback(Clock)

    def training_step(self, model, inputs, *args, **kwargs):
        self.counts["tokens"] += int(inputs["attention_mask"].sum())
        self.counts["scored_tokens"] += int((inputs["labels"] != -100).sum())
        return super().training_step(model, inputs, *args, **kwargs)


def padded(examples):
    ids, scored = ([torch.tensor(example[part]) for example in examples] for part in (0, 1))
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    ids, scored = (pad_sequence(rows, batch_first=True) for rows in (ids, scored))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~scored, -100)}


def main(peer, model, scratch, micro_batch, accumulation, epochs):
    hardware = detect(Placement())
    if "deepspeed" in PEERS[peer]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    arguments = TrainingArguments(
        output_dir=str(Path(scratch, peer)),
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=int(accumulation),
        num_train_epochs=int(epochs),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=hardware.has_bf16,
        use_cpu=hardware.device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        **PEERS[peer],
    )
    with Path(scratch, f"{peer}.jsonl").open("w") as metrics:
        Timed(
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            arguments,
            data_collator=padded,
            train_dataset=json.loads(Path(scratch, "examples.json").read_text()),
            metrics=metrics,
            device=hardware.device,
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
