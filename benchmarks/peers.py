"""The peers that speed.py times. Each reads job.json in a folder, and writes there a line a step.

The DeepSpeed peers need a GPU and `pip install deepspeed liger-kernel`. They get Liger's kernels and no memory cap.
"""

import json
import os
import socket
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from shoestring.config.settings import MemoryConfig
from shoestring.planner.hardware import detect, peak_bytes

LEARNING_RATE = 2e-5


def padded(examples):
    ids, scored = ([torch.tensor(example[part]) for example in examples] for part in (0, 1))
    mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True)
    ids, scored = (pad_sequence(rows, batch_first=True) for rows in (ids, scored))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~scored, -100)}


def trainer(job, hardware, log):
    """The transformers Trainer on padded batches: fp32 weights, and mixed precision where the hardware has bf16."""
    step = {}

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            step.update(scored_tokens=0, started=time.perf_counter())

        def on_log(self, *_, logs, **__):  # reading the loss has waited for the device
            if "loss" in logs:
                log(logs["loss"], **step)

    class Counting(Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            step["scored_tokens"] += int((inputs["labels"] != -100).sum())
            return super().training_step(model, inputs, *args, **kwargs)

    arguments = TrainingArguments(
        output_dir=job["scratch"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["accumulation"],
        num_train_epochs=job["epochs"],
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=hardware.has_bf16,
        use_cpu=hardware.device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
    )
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    Counting(model, arguments, data_collator=padded, train_dataset=job["examples"], callbacks=[Clock]).train()


def bare_loop(job, hardware, log):
    """What the Trainer computes, with none of its own overhead."""
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).to(hardware.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

    def learn(ids, is_last):
        with torch.autocast(hardware.device, torch.bfloat16, enabled=hardware.has_bf16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        (loss / job["accumulation"]).backward()
        if is_last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    repeat_whole_rows(job, hardware, log, learn)


def deepspeed_offload(job, hardware, log, **zero):
    import deepspeed
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    apply_liger_kernel_to_llama()
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16).to(hardware.device).train()
    model.gradient_checkpointing_enable()
    offload = {"device": "cpu", "pin_memory": True}
    settings = {
        "train_micro_batch_size_per_gpu": job["micro_batch"],
        "gradient_accumulation_steps": job["accumulation"],
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.0}},
        "zero_optimization": zero | {"offload_optimizer": offload, "overlap_comm": True, "reduce_bucket_size": 2e8},
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

    def learn(ids, _is_last):
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()  # which counts the micro-batches itself
        return loss

    repeat_whole_rows(job, hardware, log, learn)


def repeat_whole_rows(job, hardware, log, learn):
    """For a shape's one batch, whose rows are all of one length."""
    rows = torch.tensor([ids for ids, _ in job["examples"]])
    for _ in range(job["epochs"]):
        started, micros = time.perf_counter(), rows.to(hardware.device).split(job["micro_batch"])
        losses = [learn(ids, ids is micros[-1]).detach() for ids in micros]
        log(torch.stack(losses).mean().item(), rows[:, 1:].numel(), started)


PEERS = {
    "trainer": trainer,
    "loop": bare_loop,
    "zero2": partial(deepspeed_offload, stage=2),
    "zero3-reflow": partial(deepspeed_offload, stage=3, reflow={}),
}


def main(peer, folder):
    hardware = detect(MemoryConfig())
    with Path(folder, f"{peer}.jsonl").open("w") as metrics:

        def log(loss, scored_tokens, started):
            line = {"loss": loss, "scored_tokens": scored_tokens, "seconds": time.perf_counter() - started}
            line["gpu_bytes"], line["host_bytes"] = peak_bytes(hardware.device)
            print(json.dumps(line), file=metrics, flush=True)

        PEERS[peer](json.loads(Path(folder, "job.json").read_text()) | {"scratch": folder}, hardware, log)


if __name__ == "__main__":
    main(*sys.argv[1:])
