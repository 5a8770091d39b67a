import pytest

from harness import Layout, PipelineError
from harness.layout import complete, format_ranks


def completed(**groups):
    layout = Layout.uniform(2, num_nodes=2)
    for name, each in groups.items():
        layout.add(name, each)
    complete(layout)
    return layout


def test_without_plugins_all_ranks_are_replicas():
    layout = completed()
    assert layout["world"] == layout["dp"] == ((0, 1, 2, 3),)
    assert layout["node"] == ((0, 1), (2, 3))
    assert layout["sp"] == layout["fsdp"] == layout["vae"] == ((0,), (1,), (2,), (3,))
    assert layout.places[3] == (1, 1, "node-1")


@pytest.mark.parametrize(("given", "derived"), [("dp", "sp"), ("sp", "dp")])
def test_dp_and_sp_follow_from_each_other_in_declared_order(given, derived):
    assert completed(**{given: [[3, 1], [2, 0]]})[derived] == ((3, 2), (1, 0))


def test_a_group_may_leave_ranks_out():
    layout = completed(pair=[[3, 1]])
    assert [layout.members("pair", rank) for rank in range(4)] == [None, (3, 1), None, (3, 1)]


@pytest.mark.parametrize(
    ("groups", "complaint"),
    [
        ({"pair": [0, 1]}, "a list of lists"),
        ({"pair": [[0], []]}, "empty"),
        ({"pair": [[-1, 1.0, True]]}, r"names \[-1, 1.0, True\]"),
        ({"node": [[0]]}, "declared already; use another name"),
        ({"dp": [[0, 1], [2, 3]], "sp": [[0, 1], [2, 3]]}, "declare only one of the two"),
    ],
)
def test_refusals(groups, complaint):
    with pytest.raises(PipelineError, match=complaint):
        completed(**groups)


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([3, 1], "3, 1"), ([0, 1, 2, 3, 7], "0-3, 7"), (range(1024), "0-1023"), (range(0, 1024, 4), "0, 4, ..., 1020")],
)
def test_ranks_are_spelled_short(ranks, text):
    assert format_ranks(ranks) == text
