# GPT-J-6B on WikiText-2, sharded over two GPUs and offloaded in RAM, in a fixed order. Needs the datasets extra.
#   shoestring train --config recipes/gptj-wikitext.yaml
model: EleutherAI/gpt-j-6b
data: Salesforce/wikitext:wikitext-2-raw-v1   # its validation split is the held-out data
out: runs/gptj-wikitext
seq_len: 2048
batch_tokens: 32768
epochs: 1
shuffle: false   # the order of the file; for your own, set order: FILE

workers: 2
shard: true      # each worker holds and updates half of the model
offload: host
