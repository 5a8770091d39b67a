"""Copies between a CUDA device and the host, through pinned memory and on a stream of their own.

PyTorch's pinned allocator caches its buffers, and reuses none while a copy from or to it is under way.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor


class Staging:
    """Moves blocks between the GPU and the host while training goes on: `Contents` downloads, `add_draws` uploads."""

    def __init__(self) -> None:
        self._stream_on = functools.cache(torch.cuda.Stream)

    def download(self, blocks: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        """Start copying `blocks` to the host. The result waits for the copies and returns them."""
        # The caller may overwrite its tensors while the side stream still reads.
        snapshots = {name: part.clone(memory_format=torch.contiguous_format) for name, part in blocks.items()}
        stream = self._stream_on(next(iter(blocks.values())).device)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        copies = {}
        with torch.cuda.stream(stream):
            for name, part in snapshots.items():
                copies[name] = pinned(part.shape, part.dtype).copy_(part, non_blocking=True)
                part.record_stream(stream)
        done = stream.record_event()

        def wait() -> dict[str, Tensor]:
            done.synchronize()
            return copies

        return wait

    def upload(self, rows: Tensor, device: torch.device) -> Tensor:
        """Pinned `rows` on the device. The copy runs beside the work already queued, and later work waits for it."""
        stream = self._stream_on(device)
        with torch.cuda.stream(stream):
            copy = rows.to(device, non_blocking=True)
        current = torch.cuda.current_stream(device)
        current.wait_stream(stream)
        copy.record_stream(current)
        return copy


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, pin_memory=True)
