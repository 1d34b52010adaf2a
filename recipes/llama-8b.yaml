# Every parameter of Llama-3.1-8B on one 24 GB card. What does not fit is offloaded in RAM; plan says how much.
#   shoestring plan --config recipes/llama-8b.yaml
#   shoestring train --config recipes/llama-8b.yaml
model: meta-llama/Llama-3.1-8B   # gated: accept its terms, then run hf auth login
data: chats.jsonl
out: runs/llama-8b
seq_len: 2048
batch_tokens: 32768   # a long step hides the traffic to RAM behind its compute
gpu_memory: 23GiB
precision: compact    # 4.1 bytes a parameter, with AdamW's moments
