"""How many graphs a Wan block compiles to, and that they compute what the eager block does."""

import pytest
import torch

from harness.testing import run_ranks
from harness_plugins.compile import Compile
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.attention import TeacherForcing
from tests.graphs import counted
from tests.plugins.video import tiny
from tests.plugins.video.test_sampler import sample
from tests.plugins.video.test_transformer import inputs


def compiled(model):
    Compile(backend="counting").harness_transform_model(model)
    return model


def train(context):
    """Two steps, eagerly and compiled, with layers that are recomputed in the backward pass."""
    peers, results = context.groups["sp"], []
    own = [x.chunk(peers.size, dim)[peers.rank] for x, dim in zip(inputs(8, 2), (2, 1, 1), strict=True)]
    with counted() as graphs:
        for model in (tiny.transformer(num_layers=3), compiled(tiny.transformer(num_layers=3))):
            model.gradient_checkpointing = True
            for _ in range(2):
                output = model(*own, TeacherForcing(2, peers))
                output.square().mean().backward()
            results.append([output.detach(), *(each.grad for each in model.parameters())])
        return len(graphs), *results


@pytest.mark.ranks
@pytest.mark.compat
def test_all_layers_train_as_one_graph_with_their_exchanges():
    for graphs, expected, found in run_ranks(train, 2, plugins={"mesh": {"sp": 2}}):
        assert graphs == 1
        torch.testing.assert_close(found, expected)


@pytest.mark.compat
def test_a_rollout_compiles_a_few_graphs_whatever_its_length():
    settings = Rollout(window=3, sinks=1, steps=1)
    with counted() as graphs:
        found = sample(compiled(tiny.transformer(num_layers=3)), settings, 0, 12)
        assert 0 < len(graphs) <= 4
    torch.testing.assert_close(found, sample(tiny.transformer(num_layers=3), settings, 0, 12))
