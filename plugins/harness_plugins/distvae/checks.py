"""What a split VAE cannot do, refused with the remedy. All members of a group reach the same verdict."""

from typing import Any

import torch
from distvae.vae import decoder_adapter_name, encoder_adapter_name
from torch.distributed.tensor import DTensor

import harness

KEY = "plugins.distvae"


def check_splittable(vae: Any) -> None:
    name = type(vae).__name__
    if any(isinstance(parameter, DTensor) for parameter in vae.parameters()):
        message = f"FSDP2 has sharded this {name}, so it cannot be split too; freeze it and keep it out of `mesh.wrap`"
    elif not (hasattr(vae, "config") and encoder_adapter_name(vae) and decoder_adapter_name(vae)):
        message = (
            f"distvae cannot split a {name}; use diffusers' AutoencoderKLWan or AutoencoderKL, or set `distvae: false`"
        )
    elif any(parameter.requires_grad for parameter in vae.parameters()):
        message = (
            f"this {name} is being trained, and a split VAE passes on no gradients; "
            "freeze it with `requires_grad_(False)`, or set `distvae: false` in the stage that trains it"
        )
    elif any(parameter.is_meta for parameter in vae.parameters()):
        message = f"this {name} is on the meta device; load its weights before calling `harness_parallelize_vae`"
    else:
        return
    raise harness.PipelineError(message, key=KEY)


def check_same_weights(vae: torch.nn.Module, group: harness.Group) -> None:
    """Refuse members whose VAEs differ, since each computes its rows with its own weights. Collective."""
    sums = torch.stack([parameter.double().abs().sum() for parameter in vae.parameters()]).cpu()
    first, *others = group.all_gather_object(sums)
    for rank, other in zip(group.ranks[1:], others, strict=True):
        if other.shape != first.shape or not torch.allclose(first, other, rtol=1e-9, atol=0, equal_nan=True):
            raise harness.PipelineError(
                f"ranks {group.ranks[0]} and {rank} share a VAE but hold different weights for it; "
                "load the same weights on all ranks before calling `harness_parallelize_vae`",
                key=KEY,
            )


def check_rows(rows: int, stride: int, ranks: int, *, tile: bool) -> None:
    """Refuse an input, or one of diffusers' tiles of it, whose `rows` do not give each rank a band of `stride` rows."""
    what, change = ("a tile", "the VAE's tile size and stride") if tile else ("an input", "the height")
    if rows % stride:
        nearest = " or ".join(str(n * stride) for n in (rows // stride, rows // stride + 1) if n)
        message = f"{what} has {rows} rows, which is no multiple of the VAE's stride of {stride}; "
        message += f"change {change} so that it has {nearest}"
    elif rows // stride < ranks:
        message = f"{what} has too few latent rows, {rows // stride}, for a VAE group of {ranks} ranks; "
        message += f"set `distvae.size` to at most {rows // stride}, or change {change} so that it has at least {ranks}"
    else:
        return
    raise harness.PipelineError(message + (", or call the VAE's `disable_tiling()`" if tile else ""), key=KEY)
