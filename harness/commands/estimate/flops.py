"""The floating-point operations of matrix products, convolutions and attention, by torch's own formulas."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

_CPU_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


def count_flops(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> tuple[str, int]:
    """The kind of an operator's work, and its amount."""
    if name == _CPU_ATTENTION:  # torch has formulas only for the kernels of GPUs
        return "attention", _attention(*args[:3], key_products=1, value_products=1)
    if name == f"{_CPU_ATTENTION}_backward":  # it computes the scores again, and then two gradients of each product
        return "attention", _attention(*args[1:4], key_products=3, value_products=2)
    formula = flop_registry.get(function.overloadpacket)
    kind = "convolutions" if "conv" in name else "attention" if "attention" in name else "matrix products"
    return kind, formula(*args, **kwargs, out_val=result) if formula else 0


def _attention(query: Tensor, key: Tensor, value: Tensor, *, key_products: int, value_products: int) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (key_products * key.shape[-1] + value_products * value.shape[-1])
