import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import harness
from harness.compat.collectives import new_group
from harness.testing import run_ranks

pytestmark = pytest.mark.ranks

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


class Groups:
    @harness.hookimpl
    def harness_setup_groups(self, layout):
        layout.add("pair", [[3, 1], [2, 0]])
        layout.add("again", [[3, 1], [2, 0]])
        layout.add("sorted", [[1, 3], [0, 2]])
        layout.add("trio", [[2, 3, 1]])


def on_four_ranks(function):
    return run_ranks(function, 4, plugins={"groups": Groups()})


def value(rank, dtype=torch.float32):
    """A strided tensor that tells its rank."""
    return ((torch.arange(24).view(4, 6) * (rank + 1)) % 7).to(dtype)[:, ::2].T


def same(a, b):
    return a.dtype == b.dtype and torch.equal(a.double(), b.double())


def finish(result, async_op):
    return result.wait() if async_op else result


@pytest.mark.compat
@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_equal_plain_torch_distributed(async_op):
    def work(context):
        me = dist.get_rank()
        plain = {ranks: new_group(ranks, timedelta(minutes=1), "gloo", "") for ranks in [(3, 1), (2, 0), (2, 3, 1)]}
        checked = 0
        for group in (context.groups["pair"], context.groups["trio"]):
            if group.rank is None:
                continue
            raw, root = plain[group.ranks], group.ranks[1]
            for by_global in (True, False):
                src = {"src": root} if by_global else {"group_src": 1}
                dst = {"dst": root} if by_global else {"group_dst": 1}
                ours, theirs = value(me), value(me).contiguous()
                finish(group.broadcast(ours, **src, async_op=async_op), async_op)
                dist.broadcast(theirs, group=raw, **src)
                assert same(ours, theirs)

                ours, theirs = value(me), value(me).contiguous()
                finish(group.reduce(ours, **dst, async_op=async_op), async_op)
                dist.reduce(theirs, group=raw, **dst)
                assert same(ours, theirs if me == root else value(me))

                expected = [torch.empty(3, 4) for _ in group.ranks] if me == root else None
                dist.gather(value(me).contiguous(), expected, group=raw, **dst)
                torch.testing.assert_close(
                    finish(group.gather(value(me), **dst, async_op=async_op), async_op), expected
                )

                parts = [value(rank + 5) for rank in group.ranks] if me == root else None
                ours, theirs = value(me), torch.empty(3, 4)
                finish(group.scatter(ours, parts, **src, async_op=async_op), async_op)
                dist.scatter(theirs, parts and [part.contiguous() for part in parts], group=raw, **src)
                assert same(ours, theirs)

                assert group.broadcast_object({"from": me}, **src) == {"from": root}
                assert group.gather_object(me, **dst) == (list(group.ranks) if me == root else None)

            for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT):
                ours, theirs = value(me), value(me).contiguous()
                finish(group.all_reduce(ours, op, async_op=async_op), async_op)
                dist.all_reduce(theirs, op, raw)
                assert same(ours, theirs)

            expected = [torch.empty(3, 4) for _ in group.ranks]
            dist.all_gather(expected, value(me).contiguous(), raw)
            torch.testing.assert_close(finish(group.all_gather(value(me), async_op=async_op), async_op), expected)

            sent, theirs = torch.arange(12.0).view(6, 2) + 100 * me, torch.empty(6, 2)
            dist.all_to_all_single(theirs, sent, group=raw)
            assert same(finish(group.all_to_all(sent, async_op=async_op), async_op), theirs)

            ours, theirs = value(me), torch.empty(3, 4)
            if group.rank == 0:
                finish(group.send(value(me), group_dst=1, async_op=async_op), async_op)
                dist.send(value(me).contiguous(), group=raw, group_dst=1)
            elif group.rank == 1:
                finish(group.recv(ours, group.ranks[0], async_op=async_op), async_op)
                dist.recv(theirs, group.ranks[0], raw)
                assert same(ours, theirs)
            finish(group.barrier(async_op=async_op), async_op)
            assert group.all_gather_object(me) == list(group.ranks)
            checked += 1
        return checked

    assert on_four_ranks(work) == [1, 2, 2, 2]


def test_every_dtype_moves_and_reduces():
    def work(context):
        group, me = context.groups["pair"], dist.get_rank()
        for dtype in DTYPES:
            expected = [value(rank, dtype) for rank in group.ranks]
            assert all(map(same, group.all_gather(value(me, dtype)), expected)), dtype
            gathered = group.gather(value(me, dtype), group_dst=1)
            assert all(map(same, gathered, expected)) if group.rank == 1 else gathered is None, dtype
            tensor = value(me, dtype)
            group.broadcast(tensor, group_src=0)
            assert same(tensor, expected[0]), dtype
            tensor = value(me, dtype)
            group.all_reduce(tensor, "max")
            assert same(tensor, torch.maximum(*(each.double() for each in expected)).to(dtype)), dtype
        return [each.item() for each in group.all_gather(torch.tensor(me))]

    assert on_four_ranks(work) == [[2, 0], [3, 1], [2, 0], [3, 1]]


def test_first_dimensions_may_differ_when_asked():
    def work(context):
        group, me = context.groups["world"], dist.get_rank()
        mine = torch.full((me, 2), me)
        nothing = group.all_gather(torch.empty(0, 3), uneven=True)
        return group.all_gather(mine, uneven=True), group.gather(mine, dst=2, uneven=True), nothing

    expected = [torch.full((rank, 2), rank) for rank in range(4)]
    for rank, (everywhere, at_root, nothing) in enumerate(on_four_ranks(work)):
        torch.testing.assert_close(everywhere, expected)
        torch.testing.assert_close(at_root, expected if rank == 2 else None)
        assert [each.shape for each in nothing] == [(0, 3)] * 4


def test_gather_list_is_filled_on_the_destination_alone():
    def work(context):
        group, me = context.groups["pair"], dist.get_rank()
        if group.rank == 0:
            with pytest.raises(ValueError, match="has 3 tensors; pass 2"):
                group.gather(value(me), [torch.zeros(3, 4)] * 3, group_dst=0)
        for targets in ([torch.zeros(3, 4), torch.zeros(3, 4)], [torch.zeros(4, 3).T, torch.zeros(4, 3).T]):
            if group.rank == 0:
                assert group.gather(value(me), targets, group_dst=0) is targets
                assert all(map(same, targets, map(value, group.ranks)))
            else:
                with pytest.warns(UserWarning, match="gather_list is left alone"):
                    assert group.gather(value(me), targets, group_dst=0) is None
                assert not any(each.any() for each in targets)
        return True

    assert all(on_four_ranks(work))


def test_all_to_all_has_a_gradient():
    def work(context):
        group, me = context.groups["trio"], dist.get_rank()
        if group.rank is None:
            return None
        mine = (torch.arange(12.0).view(2, 6) + 100 * me).requires_grad_()
        received = group.all_to_all(mine, split_dim=-1, concat_dim=0)
        (received * (me + 1)).sum().backward()
        return received.detach(), mine.grad

    _, (received, gradient), *_ = on_four_ranks(work)
    torch.testing.assert_close(received, torch.cat([torch.arange(12.0).view(2, 6)[:, 4:] + 100 * r for r in (2, 3, 1)]))
    torch.testing.assert_close(gradient, torch.tensor([[3.0, 3, 4, 4, 2, 2]] * 2))


def test_both_peers_can_receive_before_they_send():
    def work(context):
        group, received = context.groups["pair"], torch.zeros(1)
        handle = group.recv(received, group_src=1 - group.rank, async_op=True)
        group.send(torch.tensor([float(dist.get_rank())]), group_dst=1 - group.rank)
        handle.wait()
        return received.item()

    assert on_four_ranks(work) == [2, 3, 0, 1]


def test_bad_roots_are_refused_before_anything_is_sent():
    def work(context):
        group, tensor = context.groups["pair"], torch.ones(1)
        if dist.get_rank() == 3:  # alone, so a call that sent anything would hang or be mistaken for the next
            for src in ({}, {"src": 3, "group_src": 0}, {"src": 0}, {"src": 9}, {"group_src": 2}, {"group_src": -1}):
                dst = {name.replace("src", "dst"): rank for name, rank in src.items()}
                for call, root in [
                    *((each, src) for each in (group.broadcast, group.scatter, group.recv, group.broadcast_object)),
                    *((each, dst) for each in (group.reduce, group.gather, group.send, group.gather_object)),
                ]:
                    with pytest.raises(ValueError, match=r"members are the global ranks \[3, 1\]"):
                        call(tensor, **root)
        group.all_reduce(tensor)
        return tensor.item()

    assert on_four_ranks(work) == [2] * 4


@pytest.mark.compat
def test_ranks_map_in_declared_order_and_equal_groups_share_a_process_group():
    def work(context):
        pair, again, ordered = (context.groups[name] for name in ("pair", "again", "sorted"))
        assert pair.process_group is again.process_group
        assert pair.process_group is not ordered.process_group
        assert dist.get_rank(pair.process_group) == pair.rank
        return pair.ranks, pair.rank, pair.to_global(0), pair.to_group(dist.get_rank())

    assert on_four_ranks(work) == [((2, 0), 1, 2, 1), ((3, 1), 1, 3, 1), ((2, 0), 0, 2, 0), ((3, 1), 0, 3, 0)]


def test_a_rank_that_is_left_out_warns_and_does_nothing():
    def work(context):
        group, tensor = context.groups["trio"], torch.ones(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            group.all_reduce(tensor)
            gathered = group.gather(tensor, dst=3)
        return group.rank, tensor.item(), gathered is None, [(str(each.message), each.filename) for each in caught]

    outside, *inside = on_four_ranks(work)
    told = [(f"{name} does nothing on a rank that the group leaves out", __file__) for name in ("all_reduce", "gather")]
    assert outside == (None, 1, True, told)
    assert inside == [(2, 3, True, []), (0, 3, True, []), (1, 3, False, [])]


def test_a_group_of_one_needs_no_process_group():
    group, tensor = harness.Group([5], 5), torch.arange(4.0)
    group.all_reduce(tensor, "mean")
    group.broadcast(tensor, src=5)
    group.scatter(tensor, [tensor * 2], group_src=0)
    group.barrier()
    expected = torch.arange(4.0) * 2
    results = [*group.all_gather(tensor), *group.gather(tensor, dst=5, async_op=True).wait(), group.all_to_all(tensor)]
    torch.testing.assert_close(results, [expected] * 3)
    assert not dist.is_initialized()


@pytest.mark.compat
def test_a_message_of_another_dtype_is_refused():
    def work(context):
        group = context.groups["world"]
        if group.rank == 0:
            group.send(torch.ones(2, dtype=torch.float16), dst=1)
        else:
            group.recv(torch.ones(2, dtype=torch.bfloat16), src=0)

    with pytest.raises(RuntimeError, match=r"(?s)rank 0: send/recv of shape \[2\], float16.*rank 1: .*bfloat16"):
        run_ranks(work, 2)


def nccl_work(context):
    group = context.groups["world"]
    tensor = torch.full((2,), float(group.rank), device="cuda")
    group.all_reduce(tensor)
    torch.cuda.set_sync_debug_mode("error")
    group.all_reduce(tensor)
    gathered = group.all_gather(tensor[: group.rank + 1], uneven=True)
    torch.cuda.set_sync_debug_mode("default")
    return [each.tolist() for each in gathered]


@pytest.mark.gpu
def test_nccl_collectives_do_not_block_the_host():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert run_ranks(nccl_work, 2, accelerator="cuda") == [[[2.0], [2.0, 2.0]]] * 2
