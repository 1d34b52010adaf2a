# GPT-J-6B on one 24 GB card, learning a folder of notes. Run it where the user/ folder is:
#   shoestring train --config recipes/gptj-notes.yaml
# gptj_notes.py makes the same run from Python, for any user and bot.
model: EleutherAI/gpt-j-6b
data: user/bot/vault
out: user/bot/output
clean_text: true    # learn the words, not the Markdown
seq_len: 2048
gpu_memory: 23GiB

optimizer: sgd      # with no momentum it keeps no state
freeze: random      # about two thirds of the parameters rest at any time

epochs: 10          # at most
eval_every: 20
stop_at_loss: 2.0   # on the held-out notes
