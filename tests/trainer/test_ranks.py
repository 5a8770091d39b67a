"""`harness.Trainer` on several ranks, started in each of Lightning's ways, against one process."""

import json
from contextlib import chdir

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

import harness
from tests.launch import nodes
from tests.launch.test_guard import alive
from tests.manual import blocks
from tests.models import Data, Net
from tests.support import free_port, harness_cli, pipeline, run_ok, target, wait_until
from tests.trainer.scripts import STEP, Forked, Python

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore")]

SCRIPT = ("-m", "tests.trainer.scripts")
SAVING = {"output_dir": "run", "checkpoint": {"every_n_steps": 2}}


def torchrun(ranks=2):
    shared = nodes.rendezvous() | {"WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": "job", "GROUP_RANK": 0}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


def srun():
    shared = {"MASTER_ADDR": "127.0.0.1", "SLURM_NTASKS_PER_NODE": 1, "SLURM_NNODES": 2, "SLURM_JOB_NAME": "job"}
    return [each | shared for each in nodes.srun(nodes=2, tasks=1)]


def start(folder, how, **settings):
    """Returns the statuses of the processes that were started, and all their output. Leaves no rank running."""
    settings = json.dumps({"devices": 1, "num_nodes": 2} | settings if how == "srun" else {"devices": 2} | settings)
    if how == "python":
        commands = [Python(*SCRIPT, settings, cwd=folder, env={"MASTER_PORT": free_port()})]
    else:
        environments = {"torchrun": torchrun, "srun": srun, "alone": lambda: [{"MASTER_PORT": free_port()}]}[how]()
        commands = [Forked(settings, cwd=folder, env=each) for each in environments]
    with nodes.ending(commands):
        results = [each.wait() for each in commands]
        wait_until(lambda: not any(alive(int(path.name[4:])) for path in folder.glob("pid-*")), timeout=30)
    return [each.status for each in results], "".join(each.output for each in commands)


def finish(folder, how, **settings):
    statuses, output = start(folder, how, **settings)
    assert not any(statuses), output
    return [torch.load(path) for path in sorted(folder.glob("result-*.pt"))]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    (result,) = finish(tmp_path_factory.mktemp("alone"), "alone", devices=1, batch_size=4)
    assert result["best"] != result["last"]
    return result


def assert_agrees(results, one_process):
    for result in results:
        for key in ("weights", "last", "best"):
            torch.testing.assert_close(result[key], one_process[key], rtol=1e-4, atol=1e-5)
        assert result["draw"] == results[0]["draw"]


@pytest.mark.parametrize(
    ("how", "settings"),
    [
        pytest.param("python", {}, marks=pytest.mark.compat),
        ("python", {"strategy": "ddp_spawn"}),
        pytest.param("alone", {"strategy": "ddp_fork"}, marks=pytest.mark.quick),
        ("alone", {"strategy": "ddp_notebook", "pipeline": {"plugins": {"mesh": {"fsdp": 2}}, **SAVING}}),
        pytest.param("torchrun", {"pipeline": {"plugins": {"mesh": {"fsdp": 2}}}}, marks=pytest.mark.compat),
        ("torchrun", {"strategy": "ddp_find_unused_parameters_false", "pipeline": SAVING}),
        ("srun", {}),
    ],
)
def test_two_ranks_give_the_result_of_one_process(tmp_path, one_process, how, settings):
    results = finish(tmp_path, how, **settings)
    assert_agrees(results, one_process)
    if len(results) == 2:  # as under Lightning, ranks that are started for one call return no predictions
        assert sorted(results[0]["predicted"] + results[1]["predicted"]) == list(range(7))


@pytest.mark.parametrize(
    ("how", "fault", "settings", "words"),
    [
        ("python", ("raise", 1), {}, ["rank 1 raised", "the loss is cursed", "scripts.py"]),
        ("python", ("SIGKILL", 1), {}, ["rank 1 was killed by SIGKILL"]),
        ("python", ("SIGKILL", 0), {}, ["rank 0", "was killed"]),
        ("python", ("SIGSTOP", 1), {}, ["rank 1 does not answer", "rank 0 waits in"]),
        ("python", ("sleep", 0), {}, ["rank 0 kept the others waiting", "time.sleep(1000)"]),
        ("python", ("raise", 0), {"strategy": "ddp_spawn"}, ["rank 0 raised", "ProcessRaisedException"]),
        ("torchrun", ("raise", 0), {}, ["rank 0 raised", "the loss is cursed"]),
        ("torchrun", ("SIGKILL", 1), {}, ["rank 1 was killed"]),
        ("torchrun", ("sleep", 1), {}, ["rank 1 kept the others waiting", "time.sleep(1000)"]),
        ("srun", ("SIGKILL", 1), {}, ["rank 1 on node 1", "went silent"]),
        ("srun", ("sleep", 1), {}, ["rank 1 kept the others waiting"]),
        ("alone", ("sleep", 1), {"strategy": "ddp_fork"}, ["rank 1 kept the others waiting"]),
        ("alone", ("raise", 1), {"strategy": "ddp_fork"}, ["rank 1 raised", "ProcessRaisedException"]),
    ],
)
def test_a_fault_ends_the_job_and_is_named(tmp_path, how, fault, settings, words):
    settings = settings | {"pipeline": {"guard": {"timeout": 3}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path))
        patch.setattr("tempfile.tempdir", None)
        statuses, output = start(tmp_path, how, fault=fault, **settings)
    assert all(statuses), output
    assert f"at step {STEP}" in output, output
    assert [word for word in words if word not in output] == [], output
    assert "Connection closed by peer" not in output


def test_the_script_gets_the_exception_of_a_spawned_rank_0_and_not_that_of_a_rank_that_lost_the_store(tmp_path):
    statuses, output = start(tmp_path, "python", fault=("raise last", 0), strategy="ddp_spawn")
    assert all(statuses), output
    assert "the logger is cursed" in output.partition("ProcessRaisedException: ")[2], output


@pytest.mark.parametrize(("how", "rank"), [("python", 0), ("torchrun", 1)])
def test_a_rank_whose_script_ends_early_is_named(tmp_path, how, rank):
    statuses, output = start(tmp_path, how, leaves=rank, pipeline={"output_dir": "run"})
    assert any(statuses), output
    assert f"rank {rank} reached the end of its script, or raised in it, while others waited" in output


def test_an_exception_on_all_ranks_is_the_scripts_to_handle(tmp_path, one_process):
    assert_agrees(finish(tmp_path, "torchrun", fault=("raise", "all"), attempts=2), one_process)


@pytest.mark.parametrize(
    ("how", "fault", "status", "settings"),
    [
        ("torchrun", ("SIGKILL", 1), 1, {}),
        ("python", ("SIGTERM", 1), 143, {}),
        ("alone", ("SIGUSR1", 0), 138, {"strategy": "ddp_fork"}),
    ],
)
def test_the_same_command_continues_bit_for_bit(tmp_path, how, fault, status, settings):
    settings = settings | {"dropout": 0.2, "pipeline": SAVING | {"plugins": {"ema": {}}}}
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
    whole = finish(tmp_path / "whole", "torchrun", **settings | {"strategy": "ddp"})
    statuses, output = start(tmp_path / "broken", how, fault=fault, **settings)
    assert statuses[0] == status, output
    assert ("Saved step 4" in output) == (status > 128)
    resumed = finish(tmp_path / "broken", how, fault=fault, **settings)
    for key in ("weights", "last", "best"):
        torch.testing.assert_close(resumed[0][key], whole[0][key], rtol=0, atol=0)


class Reentrant(Net):
    """Runs under DDP only if that does not search for unused parameters."""

    def errors(self, batch):
        x = batch["x"].requires_grad_()
        return (checkpoint(self.net, x, use_reentrant=True).squeeze(1) - batch["y"]) ** 2

    def on_train_start(self):
        assert not self.trainer.model.find_unused_parameters


def zeroing_hook(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer().zero_())
    return done


def fit(tmp_path, model, **options):
    strategy = DDPStrategy(start_method="fork", **options)
    with chdir(tmp_path):
        settings = {"max_steps": 4, "logger": False, "enable_progress_bar": False, "pipeline": SAVING}
        harness.Trainer(accelerator="cpu", devices=2, strategy=strategy, **settings).fit(model, Data())
    return model.state_dict()


@pytest.mark.parametrize(
    ("cls", "options", "warning"),
    [
        (Reentrant, {"find_unused_parameters": False}, "find_unused_parameters=False lets DDP rebuild its buckets"),
        (Reentrant, {"static_graph": True}, "static_graph=True lets DDP rebuild its buckets"),
        (Net, {"gradient_as_bucket_view": True, "ddp_comm_hook": default_hooks.allreduce_hook}, None),
    ],
)
def test_ddps_options_are_honoured_with_a_warning_if_resume_is_inexact(tmp_path, capfd, cls, options, warning):
    (tmp_path / "plain").mkdir()
    torch.manual_seed(0)
    expected = fit(tmp_path / "plain", Net())
    torch.manual_seed(0)
    torch.testing.assert_close(fit(tmp_path, cls(), **options), expected)
    said = capfd.readouterr().err
    assert said.count("will not be bit for bit") == bool(warning)
    assert (warning or "") in said


def test_a_communication_hook_is_what_reduces_the_gradients(tmp_path):
    model = Net(lr=0.01)
    before = model.net[0].weight.detach().clone()
    decay = torch.tensor([1 - 0.01 * 0.01 * 0.95**step for step in range(4)]).prod()
    torch.testing.assert_close(fit(tmp_path, model, ddp_comm_hook=zeroing_hook)["net.0.weight"], before * decay)


def test_a_pipeline_has_the_same_options(tmp_path):
    def strategy(**options):
        return {"max_steps": 3, "strategy": target(DDPStrategy, **options)}

    path = pipeline(tmp_path, model=target(Reentrant), trainer=strategy(static_graph=True))
    assert "static_graph=True lets DDP rebuild" in run_ok(path)
    hook = strategy(ddp_comm_hook=f"{default_hooks.__name__}.allreduce_hook")
    refused = harness_cli("run", pipeline(tmp_path / "b", trainer=hook, plugins={"mesh": {"fsdp": 2}}))
    assert refused.status == 2
    assert "a communication hook needs DDP" in refused.output


@pytest.mark.parametrize("page", ["../README.md", "trainer.md"])
def test_the_manuals_scripts_run(tmp_path, page):
    head = "from tests.models import Data, Net\nNet.test_step = Net.validation_step\nmodel, data = Net(), Data()\n"
    (tmp_path / "train.py").write_text(head + blocks(page, "python")[0])
    result = Python("train.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "", "MASTER_PORT": free_port()}).wait()
    assert result.status == 0, result.output
    assert (tmp_path / "runs/a/fit/checkpoints/step-00000020").is_dir()
