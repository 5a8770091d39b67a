"""Looking at all of a step's gradients in few calls."""

import torch
from torch import Tensor


def norm(gradients: list[Tensor]) -> Tensor:
    """The sum of the gradients' norms.

    `get_total_norm` would spend more time on sorting and moving small gradients than on the norms.
    """
    if not gradients:
        return torch.zeros((), device="cpu")
    norms = torch._foreach_norm(gradients)
    if len({each.device for each in gradients}) > 1:
        norms = tuple(each.to(gradients[0].device) for each in norms)
    return torch.stack(norms).sum(dtype=torch.float32)
