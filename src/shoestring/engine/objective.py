"""What a run minimizes, and the head's forward and backward, which compute it a chunk of tokens at a time.

To add an objective, give it a name in `ObjectiveName`, a case in `choose_objective`, and a condition in
`_objective_name`. It then works with every placement, micro-batch size and layout of ranks.

Every loss here is a sum, never a mean. The engine divides by the whole step's divisor, so that the result does not
depend on how the step is cut into replicas, micro-batches and chunks.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function
from transformers import PreTrainedConfig

from shoestring.compat import any_length
from shoestring.config.settings import OptimizerConfig
from shoestring.data.dataset import Batch
from shoestring.engine.kernels import autocast, compile_static
from shoestring.modeling.layered import LayeredModel, MicroBatch
from shoestring.optim.rules import CPU_SLICE_VALUES
from shoestring.planner.plan import Plan

ObjectiveName = Literal["cross_entropy", "chunk_mse"]

# These are scalar sums by name. The one named "loss" is minimized, and any others are only reported.
Metrics = dict[str, Tensor]
TokenLoss = Callable[[Tensor, Tensor], Metrics]
SequenceLoss = Callable[[Tensor], Metrics]


def count_loss_tokens(batch: Batch) -> int:
    return batch.scored_tokens


@dataclass(frozen=True)
class Objective:
    """The loss of a step is the sum of the token loss and the sequence loss, divided by the divisor.

    Attributes:
        token_loss: Takes the logits (tokens, vocabulary) and the labels (tokens,) of any subset of the loss tokens.
        sequence_loss: Takes the log-probabilities (sequences,) of a micro-batch's sequences, in order. Each is the sum
            over that sequence's loss tokens. Sequences that the loss compares must share a row, which is never split.
        divisor: Counts what the loss is a mean over, in any subset of a step's rows.
        uses_logits: If false, the head is skipped and `token_loss` takes the last hidden states (tokens, width).
        is_cross_entropy: Whether the loss is in nats a token, and so can be compared with the held-out loss.
    """

    token_loss: TokenLoss | None = None
    sequence_loss: SequenceLoss | None = None
    divisor: Callable[[Batch], int] = count_loss_tokens
    uses_logits: bool = True
    is_cross_entropy: bool = False


def choose_objective(settings: OptimizerConfig, model_config: PreTrainedConfig) -> Objective:
    match _objective_name(model_config):
        case "cross_entropy":
            return Objective(token_loss=cross_entropy(settings.label_smoothing), is_cross_entropy=True)
        case "chunk_mse":
            return Objective(token_loss=chunk_mse, uses_logits=False)


def _objective_name(model_config: PreTrainedConfig) -> ObjectiveName:
    # The model's config is asked, since a chunked model's checkpoint goes on with the loss that it had.
    if getattr(model_config, "guide_loss", None) == "mse":
        return "chunk_mse"
    return "cross_entropy"


def cross_entropy(label_smoothing: float = 0.0) -> TokenLoss:
    def token_loss(logits: Tensor, labels: Tensor) -> Metrics:
        return {"loss": F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=label_smoothing)}

    return token_loss


def chunk_mse(squared_errors: Tensor, _labels: Tensor) -> Metrics:
    """Under this loss a chunked model's hidden states, (tokens, 1), are the errors of the chunks that it predicted."""
    return {"loss": squared_errors.sum()}


class MetricSums:
    """Adds up a step's metrics on the device, so that the host waits for them only once."""

    def __init__(self) -> None:
        self._sums: Metrics = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            self._sums[name] = self._sums.get(name, 0) + value.detach().float()

    def to_host(self) -> dict[str, float]:
        values = torch.stack(list(self._sums.values())).tolist()
        return dict(zip(self._sums, values, strict=True))


class Head:
    """The model's last layer together with the loss.

    The logits are a step's largest tensor, so they exist for at most `plan.head_tokens` tokens at a time, and only
    for tokens that carry loss. Each chunk's backward runs before the next chunk's forward.
    """

    def __init__(self, layered: LayeredModel, plan: Plan, objective: Objective) -> None:
        self._layered = layered
        self._plan = plan
        self._objective = objective
        self._compiled_token_loss: TokenLoss | None = None
        if plan.compiles_update and objective.token_loss and objective.uses_logits:
            self._compiled_token_loss = compile_static(objective.token_loss)

    def forward_backward(
        self, hidden: Tensor, micro: MicroBatch, sums: MetricSums, backward: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Adds one micro-batch's metrics to `sums`, and returns the gradient of `hidden`, (rows, tokens, width).

        `backward(loss, chunk)` accumulates the gradients of the head's weights, and returns the chunk's gradient.
        """
        chunks = self._chunks(hidden, micro)
        logprob_grads: list[Tensor | None] = [None] * len(chunks)
        if self._objective.sequence_loss:
            per_token = self._logprob_grads(self._objective.sequence_loss, chunks, micro, sums)
            logprob_grads = list(per_token.tensor_split(len(chunks)))

        chunk_grads = []
        for (chunk, labels), logprob_grad in zip(chunks, logprob_grads, strict=True):
            chunk = chunk.detach().requires_grad_()
            loss = self._chunk_loss(chunk, labels, logprob_grad, sums)
            chunk_grads.append(backward(loss, chunk))

        grad_hidden = hidden.new_zeros(hidden.shape)
        grad_hidden.flatten(0, 1)[micro.loss_indices] = torch.cat(chunk_grads)
        return grad_hidden

    def predict(self, hidden: Tensor, micro: MicroBatch) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each chunk's summed cross-entropy, whatever the objective is, and its likeliest tokens (tokens,)."""
        for chunk, labels in self._chunks(hidden, micro):
            logits = self._logits(chunk)
            loss = self._sum_over_slices(cross_entropy(), logits, labels)["loss"]
            likeliest = logits.max(-1).indices  # On a CPU, argmax is slower in bf16.
            yield loss, likeliest

    def _chunks(self, hidden: Tensor, micro: MicroBatch) -> list[tuple[Tensor, Tensor]]:
        """Returns the loss tokens' hidden states (tokens, width) and labels (tokens,), in chunks of even size."""
        num_chunks = -(-len(micro.labels) // self._plan.head_tokens)
        selected = hidden.detach().flatten(0, 1)[micro.loss_indices]
        return list(zip(selected.tensor_split(num_chunks), micro.labels.tensor_split(num_chunks), strict=True))

    def _logits(self, chunk: Tensor) -> Tensor:
        with autocast(self._plan):
            return self._layered.logits(chunk)

    @record_function("compute: loss")
    def _chunk_loss(self, chunk: Tensor, labels: Tensor, logprob_grad: Tensor | None, sums: MetricSums) -> Tensor:
        """Returns a scalar whose gradient is this chunk's part of the objective's gradient."""
        outputs = self._logits(chunk) if self._objective.uses_logits else chunk
        loss = outputs.new_zeros((), dtype=torch.float32)
        if self._objective.token_loss:
            if self._compiled_token_loss:
                metrics = self._compiled_token_loss(any_length(outputs), any_length(labels))
            else:
                metrics = self._sum_over_slices(self._objective.token_loss, outputs, labels)
            sums.add(metrics)
            loss = loss + metrics["loss"]
        if logprob_grad is not None:
            loss = loss + torch.dot(logprob_grad, self._label_logprobs(outputs, labels))
        return loss

    def _logprob_grads(
        self, sequence_loss: SequenceLoss, chunks: list[tuple[Tensor, Tensor]], micro: MicroBatch, sums: MetricSums
    ) -> Tensor:
        """Returns the sequence loss's gradient with respect to each loss token's log-probability, (tokens,).

        A sequence may span several chunks, so this takes an extra forward of the head, without gradients. By the chain
        rule, the chunks then need only weigh each token's log-probability by the result.
        """
        # The generators are restored, so that any dropout in the head draws the same masks in the second forward.
        with torch.no_grad(), self._plan.backend.fork_rng(micro.labels.device):
            token_logprobs = torch.cat([self._label_logprobs(self._logits(chunk), labels) for chunk, labels in chunks])
        sequence_of_token, num_sequences = _number_sequences(micro)
        logprobs = token_logprobs.new_zeros(num_sequences).index_add(0, sequence_of_token, token_logprobs)
        metrics = sequence_loss(logprobs.requires_grad_())
        sums.add(metrics)
        (grad,) = torch.autograd.grad(metrics["loss"], logprobs)
        return grad[sequence_of_token]

    def _label_logprobs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the log-probability of each label, (tokens,), in fp32."""
        slices = self._slices(logits, labels)
        return -torch.cat([F.cross_entropy(part.float(), wanted, reduction="none") for part, wanted in slices])

    def _sum_over_slices(self, token_loss: TokenLoss, logits: Tensor, labels: Tensor) -> Metrics:
        parts = [token_loss(*piece) for piece in self._slices(logits, labels)]
        return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}

    def _slices(self, logits: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """A CPU takes a few tokens at a time, so that its fp32 copies stay in cache and leave no holes in the heap."""
        if self._plan.backend.widens_in_kernel:
            return [(logits, labels)]
        slice_tokens = max(1, CPU_SLICE_VALUES // logits.shape[1])
        return list(zip(logits.split(slice_tokens), labels.split(slice_tokens), strict=True))


def _number_sequences(micro: MicroBatch) -> tuple[Tensor, int]:
    """Returns which sequence each loss token is in, (tokens,), and the number of sequences that have loss tokens."""
    if micro.position_ids is None:  # Each row holds one sequence.
        sequence_ids = micro.loss_indices // micro.input_ids.shape[1]
    else:
        is_start = micro.position_ids.flatten() == 0
        sequence_ids = is_start.cumsum(0)[micro.loss_indices]
    distinct, sequence_of_token = sequence_ids.unique_consecutive(return_inverse=True)
    return sequence_of_token, len(distinct)
