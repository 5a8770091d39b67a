"""Reading a tensor's bytes, which `Tensor.view` refuses for some ordinary tensors."""

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """The values of `tensor` as a flat uint8 tensor: a view if it is contiguous, and otherwise a copy."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # torch calls a tensor of at most one element contiguous whatever its stride, but then refuses to view its bytes.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
