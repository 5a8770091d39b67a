"""A split VAE works on one input at a time, so members with different inputs take turns."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

import harness
from harness_plugins.distvae.checks import KEY


class VAERequest(NamedTuple):
    """What a member wants done. Members can share a turn only if their requests are equal."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool
    history: int


class VAETurn(NamedTuple):
    """One input that the whole group works on, for the members that asked for it."""

    input: torch.Tensor
    """The same on all members."""
    members: tuple[int, ...]
    """The group ranks whose input it is."""


def take_turns(
    group: harness.Group, call: str, tensor: torch.Tensor | None, device: torch.device, history: int = 0
) -> Iterator[VAETurn]:
    """Collective. Yield each distinct input of the group's members once, in one order on all of them.

    A member without an input passes `None`. Equal inputs that come with a different `history` count as distinct.
    """
    waiting = _requests(group, call, tensor, history)
    own = None if tensor is None else tensor.detach().to(device).contiguous()
    while waiting:
        leader, request = next(iter(waiting.items()))
        if own is not None and leader == group.rank:
            shared = own
        else:
            shared = torch.empty(request.shape, dtype=request.dtype, device=device)
        group.broadcast(shared, group_src=leader)
        members = [member for member, other in waiting.items() if other == request]
        if len(members) > 1:
            same = own is not None and group.rank in members and (own is shared or torch.equal(own, shared))
            answers = torch.cat(group.all_gather(torch.tensor([same], dtype=torch.uint8, device=device))).tolist()
            members = [member for member in members if answers[member]]
        for member in members:
            del waiting[member]
        yield VAETurn(shared, tuple(members))


def _requests(group: harness.Group, call: str, tensor: torch.Tensor | None, history: int) -> dict[int, VAERequest]:
    own = None
    if tensor is not None:
        own = VAERequest(tuple(tensor.shape), tensor.dtype, tensor.requires_grad and torch.is_grad_enabled(), history)
    calls, requests = zip(*group.all_gather_object((call, own)), strict=True)
    if len(set(calls)) > 1:
        doing = ", ".join(f"rank {rank} is in `{name}`" for rank, name in zip(group.ranks, calls, strict=True))
        raise RuntimeError(f"the ranks that share a VAE must make the same calls in the same order, but {doing}")
    if any(request and request.needs_grad for request in requests):
        raise harness.PipelineError(
            f"the input of `{call}` needs gradients, which a split VAE would lose; "
            "detach it, or call the unsplit VAE where gradients must pass",
            key=KEY,
        )
    return {member: request for member, request in enumerate(requests) if request}
