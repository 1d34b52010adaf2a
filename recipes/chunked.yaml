# A large model reads one vector for every 7 tokens, and guides a small one that reads them all.
#   shoestring train --config recipes/chunked.yaml
model: HuggingFaceTB/SmolLM2-135M
guide: HuggingFaceTB/SmolLM2-360M   # it must have the same tokenizer
chunk_tokens: 7
data: corpus/
out: runs/chunked
seq_len: 1024
