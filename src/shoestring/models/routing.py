"""The balancing loss of a mixture of experts, from the model's own routers and its own formula."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers import PreTrainedModel


def _default_weight(model: PreTrainedModel) -> float:
    """The weight that transformers gives the loss, which it adds only if the config asks for the routers' logits.

    Published configs have a coefficient even where they don't: gpt-oss's is 0.9, enough to drown what is to be learned.
    """
    text = model.config.get_text_config()
    if not getattr(text, "output_router_logits", False):
        return 0.0
    for holder, name in ((model, "router_aux_loss_coef"), (model, "aux_loss_coef"), (text, "router_aux_loss_coef")):
        if hasattr(holder, name):
            return getattr(holder, name)
    return 0.0


class RouterAuxLoss:
    """`weight` is the user's, or None for the model's own. It becomes 0 if the model has no such loss."""

    def __init__(self, model: PreTrainedModel, weight: float | None) -> None:
        self._formula = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        self._chosen_experts = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        recorder = getattr(model.get_decoder(), "can_record_outputs", {}).get("router_logits")
        router_class = getattr(recorder, "target_class", recorder)
        self._index = getattr(recorder, "index", 0)
        place = getattr(recorder, "layer_name", None) or ""
        self._routers: set[nn.Module] = {
            module
            for path, module in model.named_modules()
            if isinstance(router_class, type) and issubclass(type(module), router_class) and place in path
        }
        if weight is None:
            weight = _default_weight(model)
        has_loss = self._formula and self._routers and self._chosen_experts
        self.weight: float = weight if weight and has_loss else 0.0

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
