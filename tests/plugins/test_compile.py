"""The `compile` plugin, and the guard under any `torch.compile`. Only one test pays for inductor."""

import copy
import time
from pkgutil import resolve_name

import pytest
import torch
import torch._inductor.compile_fx  # imported once, before the ranks are forked
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config as inductor
from torch.utils.checkpoint import checkpoint

import harness
from harness.compat import dynamo
from harness.testing import run_ranks
from harness_plugins.compile import Compile
from tests.graphs import counted
from tests.models import Block, Net
from tests.support import assert_same_weights, harness_cli, pipeline, run_ok, target

TRAINER = {"max_steps": 4, "limit_val_batches": 0, "enable_progress_bar": False}


@pytest.mark.compat
def test_repeated_blocks_share_a_graph_even_if_torch_defines_them():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 4, dropout=0) for _ in range(3)))
    frozen = nn.Sequential(Block(4, 0), Block(4, 0)).requires_grad_(False)
    model = nn.Sequential(nn.Linear(4, 4), layers, Stack(frozen))
    x, keys = torch.randn(3, 2, 4), list(model.state_dict())
    expected = model(x)
    Compile(backend="counting").harness_transform_model(model)
    with counted() as graphs:
        torch.testing.assert_close(model(x), expected)
        assert (len(graphs), list(model.state_dict())) == (1, keys)

    twin = copy.deepcopy(model)
    nn.init.zeros_(layers[0].linear2.weight)
    torch.testing.assert_close(twin(x), expected)


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def test_mistakes_and_a_model_without_blocks_are_named(caplog):
    with pytest.raises(harness.PipelineError, match="nearest classes are Block"):
        Compile(blocks=["Blok"]).harness_transform_model(Net())
    with pytest.raises(harness.PipelineError, match="nearest are inductor"):
        Compile(backend="inducter").harness_plan()
    with pytest.raises(harness.PipelineError, match="only inductor has modes"):
        Compile(backend="eager", mode="max-autotune-no-cudagraphs").harness_plan()
    Compile().harness_transform_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert "nothing is compiled" in caplog.text


@pytest.mark.compat
def test_tritons_compiler_is_where_it_is_expected():
    module = "torch._inductor.runtime.triton_heuristics"
    assert set(dynamo.COMPILERS[module]) <= set(vars(resolve_name(f"{module}:CachingAutotuner")))


class Recomputing(Net):
    """Recomputes its blocks in the backward pass, and says how many graphs were compiled."""

    def errors(self, batch):
        first, *blocks, last = self.net
        hidden = first(batch["x"])
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return (last(hidden).squeeze(1) - batch["y"]) ** 2

    def on_train_start(self):
        torch._dynamo.utils.counters.clear()

    def on_train_end(self):
        print(f"graphs: {torch._dynamo.utils.counters['stats']['unique_graphs']}")


def train(folder, *overrides, mesh=None):
    job = pipeline(folder, model=target(Recomputing), trainer=TRAINER, plugins={"mesh": mesh or {}})
    return run_ok(job, *overrides)


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eager")
    assert "graphs: 0" in train(folder)
    return folder / "run"


@pytest.mark.ranks
def test_inductor_trains_sharded_blocks_as_eager_does(tmp_path, eager):
    # Trying each instruction set and precompiling headers would take longer than these few kernels do.
    with inductor.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        assert "graphs: 1" in train(tmp_path, "plugins.compile={}", mesh={"fsdp": 2, "wrap": ["Block"]})
    assert_same_weights(tmp_path / "run", eager, atol=1e-5)


@pytest.mark.ranks
@pytest.mark.compat
def test_a_resume_may_switch_it_on_under_ddp_and_within_a_unit_of_fsdp2_and_off_again(tmp_path, eager):
    for steps, (graphs, fsdp) in enumerate([(0, 1), (1, 1), (1, 2), (0, 1)], start=1):
        plugin = "{backend: eager}" if graphs else "false"
        output = train(tmp_path, f"trainer.max_steps={steps}", f"plugins.compile={plugin}", mesh={"fsdp": fsdp})
        one_for_each_block = fsdp > 1 and torch.__version__ < "2.9"
        assert f"graphs: {graphs * (1 + one_for_each_block)}" in output
    assert_same_weights(tmp_path / "run", eager, atol=1e-5)


def slowly(graph, inputs):
    time.sleep(3.5)
    return graph.forward


class Uneven(Net):
    """Only rank 1 compiles, with no plugin, and it is slow about the forward and the backward pass."""

    def __init__(self, then_hang: bool = False):
        super().__init__()
        self.then_hang = then_hang

    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).mean()
        if self.global_rank == 1 and self.global_step == 1:
            backend = "eager" if self.then_hang else aot_autograd(fw_compiler=slowly, bw_compiler=slowly)
            torch._dynamo.config.recompile_limit = 1
            scale = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
            loss = scale(loss)
            scale(torch.ones(2))
            time.sleep(600 * self.then_hang)
        return loss


def uneven(folder, **arguments):
    return pipeline(folder, model=target(Uneven, **arguments), trainer=TRAINER, guard={"timeout": 2})


@pytest.mark.ranks
@pytest.mark.compat
def test_compiling_on_one_rank_is_no_stall_and_its_recompile_limit_reaches_the_terminal(tmp_path):
    assert run_ok(uneven(tmp_path)).count("warning: Rank 1 has reached torch's recompile limit for '<lambda>'") == 1


@pytest.mark.ranks
def test_a_rank_that_hangs_after_compiling_is_a_stall(tmp_path):
    result = harness_cli("run", uneven(tmp_path, then_hang=True))
    assert "rank 1 kept the others waiting beyond guard.timeout of 2 s" in result.output


def exchange_in_compiled_code(context):
    group = context.groups["world"]

    def work(x):
        return (group.all_to_all(x * 2, split_dim=0, concat_dim=1) * sum(group.all_gather(x.sum()))).sin()

    results = []
    for function in (work, torch.compile(work, backend="aot_eager")):
        x = (torch.arange(4.0).view(2, 2) + group.rank).requires_grad_()
        output = function(x)
        results.append((output.detach(), *torch.autograd.grad(output.sum(), x)))
    return results


@pytest.mark.ranks
@pytest.mark.compat
def test_compiled_code_may_call_a_group():
    for plain, compiled in run_ranks(exchange_in_compiled_code, 2):
        torch.testing.assert_close(compiled, plain)
