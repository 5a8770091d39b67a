"""The zoo's comparisons on a GPU, in one process and on two ranks that share it.

Starting a process takes longer than a style does, so each test goes through several.
"""

import multiprocessing
import os
import traceback
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from tests.support import free_port
from tests.zoo.base import ZOO
from tests.zoo.comparisons import check_one_process, check_two_ranks, train_on_two_ranks

pytestmark = pytest.mark.gpu
PARTS = 3


def two_nodes(device):
    """Lightning takes no GPU twice, but two nodes may each name their first."""
    return {"accelerator": device, "devices": 1, "num_nodes": 2, "strategy": DDPStrategy(process_group_backend="gloo")}


def go_through(styles, device, folder, rank, port):
    """As one process if `rank` is None. Leaves a result or a traceback for each style."""
    warnings.simplefilter("ignore")
    if rank is None:
        work = partial(check_one_process, hardware=partial(dict, accelerator=device, devices=1))
    else:
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        work = partial(train_on_two_ranks, hardware=partial(two_nodes, device))
    for style in styles:
        try:
            result = work(style, folder=folder / style.__name__ / ("alone" if rank is None else "ranks"))
        except Exception:  # noqa: BLE001 - the test reports it
            result = traceback.format_exc()
        torch.save(result, folder / f"{style.__name__}-{rank}")


@pytest.mark.parametrize("part", range(PARTS))
def test_every_style_holds(tmp_path, device, part):
    styles, port, spawn = list(ZOO.values())[part::PARTS], free_port(), multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=go_through, args=(styles, device, tmp_path, rank, port)) for rank in (None, 0, 1)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    problems = [f"a process ended with {each.exitcode}" for each in processes if each.exitcode]
    for style in styles:
        try:
            alone, ranks = (torch.load(tmp_path / f"{style.__name__}-{rank}", "cpu") for rank in (None, 0))
            for each in (alone, ranks):
                assert not isinstance(each, str), each
            check_two_ranks(style, ranks, alone)
        except (AssertionError, FileNotFoundError) as error:
            problems.append(f"{style.__name__}: {error}")
    if problems:
        pytest.fail("\n\n".join(problems), pytrace=False)
