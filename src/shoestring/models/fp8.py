"""Running the blocks' matrix products in fp8, through torchao. The weights stay as they are stored."""

from collections.abc import Iterable

from torch import nn

from shoestring.errors import import_extra

_SIDE_MULTIPLE = 16  # which the kernels need


def use_fp8(blocks: Iterable[nn.Module], emulate: bool) -> None:
    float8 = import_extra("torchao.float8")
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=emulate)

    def suits(module: nn.Module, _name: str) -> bool:
        return type(module) is nn.Linear and not (
            module.in_features % _SIDE_MULTIPLE or module.out_features % _SIDE_MULTIPLE
        )

    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=suits, config=config)
