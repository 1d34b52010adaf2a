# Data from the Hub or from IPFS, curves in a tracker, and the result in a private Hub repository.
# Needs the datasets and tensorboard extras. Only the second command uploads anything.
#   shoestring train --config recipes/hub-to-hub.yaml
#   shoestring export runs/hub exported --push me/my-model
model: openai-community/gpt2
data: Salesforce/wikitext:wikitext-2-raw-v1
# data: ipfs://CID                  # instead, through your own gateway
# ipfs_gateway: http://127.0.0.1:8080
# ipfs_limit: 200MiB
out: runs/hub
seq_len: 256
epochs: 1
eval_every: 50
tensorboard: true   # wandb: PROJECT logs to Weights & Biases too, which uploads settings and samples
