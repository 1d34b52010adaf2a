"""The balancing loss of a mixture of experts, from the model's own routers and its own formula."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel


class Routing:
    def __init__(self, model: PreTrainedModel, weight: float | None) -> None:
        text = model.config.get_text_config()
        self._formula = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        self._chosen_experts = getattr(text, "num_experts_per_tok", None)
        recorder = getattr(model.get_decoder(), "can_record_outputs", {}).get("router_logits")
        kind, self._index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 0)
        place = getattr(recorder, "layer_name", None) or ""
        self._routers: set[nn.Module] = {
            module
            for path, module in model.named_modules()
            if isinstance(kind, type) and issubclass(type(module), kind) and place in path
        }
        wanted = getattr(text, "router_aux_loss_coef", 0.0) if weight is None else weight
        self.weight: float = wanted if wanted and self._formula and self._routers and self._chosen_experts else 0.0

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """Collects the logits of the routers that run inside `module`."""
        logits: list[Tensor] = []

        def record(_module: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            logits.append(output[self._index] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for router in self._routers.intersection(module.modules()) if self.weight else ():
                hooks.enter_context(router.register_forward_hook(record))
            yield logits

    def loss(self, logits: Sequence[Tensor], real: Tensor) -> Tensor:
        """The weighted loss of one micro-batch, from every router's logits. `real` is false on padding."""
        assert self._formula is not None
        return self.weight * self._formula(tuple(logits), logits[0].shape[-1], self._chosen_experts, real)
