# Two replicas of a two-stage pipeline, which agree through CocktailSGD: for GPUs joined by a slow link.
#   shoestring train --config recipes/cocktail-pipeline.yaml
model: facebook/opt-1.3b
data: corpus.jsonl
out: runs/cocktail
seq_len: 2048
batch_tokens: 131072
steps: 2000

workers: 4
pipeline_stages: 2
micro_batch: 1
sync: cocktail
sync_warmup: 100   # these first steps average every gradient
