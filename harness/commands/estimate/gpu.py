"""Where torch allocates differently on a GPU, have the CPU do the same. All of it lasts until the process ends."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from harness.compat import fake

_IN_FLOAT32 = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "logsumexp", "softplus"),
    *("exp", "expm1", "log", "log1p", "rsqrt", "reciprocal", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "cumsum"),
    *("cosine_similarity", "upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
"""Operators with large results that CUDA's autocast runs in float32, and the CPU's in 16 bits."""
_libraries: list[torch.library.Library] = []


def imitate_kernels() -> None:
    _libraries.append(fake.autocast_as_on_cuda(_IN_FLOAT32, _in_float32))
    attend = functional.scaled_dot_product_attention

    def fused(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """With dropout the CPU would keep all scores, where a GPU's fused kernels keep a seed."""
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    functional.scaled_dot_product_attention = fused


def imitate_optimizers(optimizers: Iterable[Optimizer]) -> None:
    """Turn on `foreach`, which is torch's default on a GPU and takes a copy of all parameters."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused") and not group.get("differentiable"):
            group["foreach"] = True


def _in_float32(operator: Any) -> Callable[..., Any]:
    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
        return value.float() if is_narrow else value

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            return operator(*map(widened, args), **kwargs)

    return kernel
