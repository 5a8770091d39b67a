"""A back end of `torch.compile`, named `counting`, that keeps the graphs it gets and runs them as they are."""

from contextlib import contextmanager

import torch

_graphs = []


@torch._dynamo.register_backend
def counting(graph, inputs, **_):
    _graphs.append(graph)
    return graph.forward


@contextmanager
def counted():
    """Gives the list of the graphs that are compiled from here on."""
    try:
        yield _graphs
    finally:
        _graphs.clear()
        torch.compiler.reset()
