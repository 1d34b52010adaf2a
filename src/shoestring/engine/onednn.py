"""Faster fp32 products on a CPU that has bf16 but no AMX. On AMD's, oneDNN runs them twice as fast as MKL.

They serve `eval`, whose default is fp32. Training on such a CPU is in bf16 unless fp32 is asked for, and then keeps
MKL's sums, which have half the rounding error.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch

_SIDE = 256


def fastest_fp32_products() -> AbstractContextManager[None]:
    return _through_onednn(_computes_in_fp32())


@contextmanager
def _through_onednn(wanted: bool) -> Iterator[None]:
    """torch takes that route only when it is allowed to round to bf16, which oneDNN does only with AMX."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    products.fp32_precision = "bf16" if wanted else before
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _computes_in_fp32() -> bool:
    """Tried too, since a later oneDNN might round on other processors."""
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_bf16") or features.get("amx_bf16"):
        return False
    values = torch.arange(_SIDE**2).sin().view(_SIDE, _SIDE)
    with _through_onednn(True):
        return torch.equal(values @ torch.eye(_SIDE), values)
