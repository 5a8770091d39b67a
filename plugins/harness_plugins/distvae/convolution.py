"""Wan's causal convolution on one band of rows, where a split Wan VAE spends most of its time."""

import torch
import torch.distributed as dist
from distvae.modules.adapters.layers.conv_adapters import WanCausalConv3dAdapter
from torch import Tensor, nn
from torch.nn.functional import conv3d, pad

import harness


class BandConvolution(nn.Module):
    """A 3 x 3 x 3 `WanCausalConv3d` that receives its neighbours' edge rows straight into its padding.

    So it does just its share of the stock layer's work. The library's layer copies the band once more for each
    neighbour, convolves rows that it then drops, and copies the rest.
    """

    def __init__(self, convolution: nn.Conv3d, group: harness.Group) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias
        self._group = group

    def forward(self, band: Tensor, before: Tensor | None = None) -> Tensor:
        """`band` is [B, C, T, rows, W], and `before` holds up to two frames that precede it."""
        frames = band.shape[2]
        if before is not None:
            band = torch.cat([before, band], dim=2)
        band = pad(band, (1, 1, 1, 1, frames + 2 - band.shape[2], 0))
        self._exchange_edges(band)
        return conv3d(band, self.weight, self.bias)

    def _exchange_edges(self, padded: Tensor) -> None:
        group, rank = self._group, self._group.rank or 0
        operations, arrived = [], {}
        for neighbour, edge, padding in ((rank - 1, 1, 0), (rank + 1, -2, -1)):
            if 0 <= neighbour < group.size:
                sent = padded[..., edge, :].contiguous()
                arrived[padding] = torch.empty_like(sent)
                for operation, row in ((dist.irecv, arrived[padding]), (dist.isend, sent)):
                    operations.append(dist.P2POp(operation, row, group.to_global(neighbour), group.process_group))
        # As one batch: NCCL runs single operations in order, so two neighbours would wait for each other.
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for padding, row in arrived.items():
            padded[..., padding, :] = row


def use_band_convolutions(split: nn.Module, group: harness.Group) -> None:
    """Put a `BandConvolution` in place of each 3 x 3 x 3 convolution that the library has split."""
    for name, layer in list(split.named_modules()):
        if isinstance(layer, WanCausalConv3dAdapter) and layer.conv3d.kernel_size == (3, 3, 3):
            split.set_submodule(name, BandConvolution(layer.conv3d, group))
