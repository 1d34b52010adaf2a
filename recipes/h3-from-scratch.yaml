# H3-125M from random weights, with GPT-2's tokenizer and attention in layer 6.
#   shoestring train --config recipes/h3-from-scratch.yaml
model: h3-125m   # or a size of your own: h3:width=256,layers=6,heads=4,attention=1+4
from_scratch: true
data: corpus/    # long documents suit it: H3 cannot pack short ones into a row
out: runs/h3
seq_len: 2048
batch_tokens: 524288
steps: 10000
lr: 6e-4
warmup: 200
weight_decay: 0.1   # never on the state-space parameters
