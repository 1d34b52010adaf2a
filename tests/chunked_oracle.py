"""The chunked model from its definition: loops, a dense mask, one unpadded example at a time."""

import oracle
import torch
import torch.nn.functional as F
from torch import nn


class Naive(nn.Module):
    def __init__(self, large, small, projection, size):
        super().__init__()
        self.large, self.small, self.size = oracle.load(large).base_model, oracle.load(small), size
        self.projection = nn.Linear(*projection.T.shape, bias=False)
        self.projection.weight.data.copy_(projection)

    def read_chunks(self, ids):
        chunks = torch.stack([self.large.get_input_embeddings()(part).mean(0) for part in ids.split(self.size)])
        return chunks, self.large(inputs_embeds=chunks[None]).last_hidden_state[0]

    def errors(self, ids):
        """For each chunk but the first."""
        chunks, states = self.read_chunks(ids)
        return [F.mse_loss(states[j - 1], chunks[j].detach()) for j in range(1, len(chunks))]

    def logits(self, ids):
        states, items = self.read_chunks(ids)[1], []  # an item is a vector, a position, and whether it is a slot
        for position, token in enumerate(ids):
            if position and position % self.size == 0:
                items.append((self.projection(states[position // self.size - 1]), position, True))
            items.append((self.small.get_input_embeddings()(token), position, False))
        vectors, positions, slots = zip(*items, strict=True)
        window = getattr(self.small.config, "sliding_window", None) or len(ids)
        mask = torch.full((len(items), len(items)), -1e9)
        for query in range(len(items)):
            for key in range(query + 1):
                if (not slots[key] or query - key <= self.size) and positions[query] - positions[key] < window:
                    mask[query, key] = 0
        output = self.small(
            inputs_embeds=torch.stack(vectors)[None],
            position_ids=torch.tensor([positions]),
            attention_mask=mask[None, None],
        )
        return output.logits[0, ~torch.tensor(slots)]

    def summed_loss(self, example, guide_loss="tokens", label_smoothing=0.0):
        ids, scored = map(torch.as_tensor, example)
        if guide_loss == "mse":
            errors = self.errors(ids)
            return sum(errors[at // self.size - 1] for at in range(self.size, len(ids)) if scored[at])
        logits, targets = self.logits(ids)[:-1][scored[1:]], ids[1:][scored[1:]]
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=label_smoothing)

    def train_on(self, steps, optimizer, **loss):
        """Without clipping. Returns each step's loss, gradient norm and mean error."""
        lines = []
        for examples in steps:
            error = sum(self.summed_loss(example, "mse") for example in examples) / oracle.scored_tokens(examples)
            mean = sum(self.summed_loss(example, **loss) for example in examples) / oracle.scored_tokens(examples)
            mean.backward()
            norm = nn.utils.get_total_norm([weight.grad for weight in self.parameters() if weight.grad is not None])
            optimizer.step()
            optimizer.zero_grad()
            lines.append((mean.item(), norm.item(), error.item()))
        return zip(*lines, strict=True)
