import pytest

import harness
from harness_plugins.distvae import DistVAE
from tests.plugins.distvae.vaes import build


def groups(declared=None, devices=4, **settings):
    layout = harness.Layout.uniform(devices)
    for name, ranks in (declared or {}).items():
        layout.add(name, ranks)
    found = DistVAE(**settings).harness_vae_groups(layout)
    return found and [list(group) for group in found]


def plan(devices, num_nodes=1, **settings):
    plugin, layout = DistVAE(**settings), harness.Layout.uniform(devices, num_nodes)
    layout.add("vae", plugin.harness_vae_groups(layout))
    return plugin.harness_plan(layout)


def test_groups_follow_sp_unless_they_are_set():
    sp = {"sp": [[1, 0], [2, 3]]}
    assert groups(sp) == [[1, 0], [2, 3]]
    assert groups({"dp": [[0, 1], [2, 3]]}) == [[0, 2], [1, 3]]
    assert groups() is None
    assert groups(sp, size=4) == [[0, 1, 2, 3]]
    assert groups(sp, ranks=[[3, 1, 0], [2]]) == [[3, 1, 0], [2]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 3}, "size: 4 ranks do not divide into VAE groups of 3; use one of 1, 2, 4"),
        ({"size": 2, "ranks": [[0, 1], [2, 3]]}, "keep one"),
        ({"ranks": [[0, 1], [2, 4]]}, "ranks: this run has ranks 0 to 3, not 4"),
        ({"ranks": [[0, 1], [1, 2, 3]]}, "more than once: 1"),
        ({"ranks": [[0, 1]]}, "in no group: 2, 3"),
        ({"ranks": [[0, 1, 2, 3], []]}, "empty"),
    ],
)
def test_groups_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(harness.PipelineError, match=message):
        groups(**settings)


def test_the_plan_maps_group_ranks_to_global_ranks():
    assert plan(4, ranks=[[0, 2], [3, 1]]) == [
        "VAE group 0: group ranks 0, 1 = global ranks 0, 2",
        "VAE group 1: group ranks 0, 1 = global ranks 3, 1",
    ]
    assert plan(2, size=1) == ["every rank runs its VAE alone"]


@pytest.mark.parametrize("size", [2, 8, 16, 1024])
def test_the_plan_stays_short(size):
    lines = plan(8, 128, size=size)
    assert len(lines) <= 5
    assert max(map(len, lines)) < 120
    assert any(line.endswith("1023") for line in lines)


def test_a_group_of_one_keeps_its_vae():
    assert DistVAE().harness_parallelize_vae(build("image"), harness.Group([0], 0)) is None
