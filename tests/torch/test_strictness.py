"""The bugs that Gloo shows a test suite are shown here too, with errors that say where."""

import pickle
import pkgutil
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from ringcomm.torch import private
from tests.torch.nursery import join, on_ranks
from tests.torch.test_starting import count_ranks

BRIEF = timedelta(seconds=0.3)


@pytest.mark.parametrize(
    ("backend", "level", "waits"),
    [("gloo", "OFF", True), ("ringcomm", "DETAIL", True), ("ringcomm", "OFF", False)],
)
@on_ranks(2, backend=None)
def test_ranks_that_both_send_first(rank, size, backend, level, waits):
    ringcomm.torch.replace_gloo()
    dist.set_debug_level(getattr(dist.DebugLevel, level))
    join(rank, size, backend)
    for send in dist.send, lambda *args: dist.isend(*args).wait():
        group = dist.new_group(timeout=BRIEF if waits else None)
        if waits:
            with pytest.raises(RuntimeError, match=r"Timed out.* send\("):
                send(torch.ones(4), 1 - rank, group)
        else:
            send(torch.ones(4), 1 - rank, group)
            assert dist.recv(torch.ones(4), 1 - rank, group) == 1 - rank
        dist.barrier()
    dist.recv(x := torch.zeros(2), 0) if rank else dist.send(x := torch.ones(2), 1)
    assert x.all()


@on_ranks(2, backend=None)
def test_detail_compares_shapes_and_dtypes(rank, size):
    def broadcast_and_meet(x):
        dist.broadcast(x, 0, group := dist.new_group())
        dist.barrier(group)

    ringcomm.torch.replace_gloo()
    join(rank, size, "gloo")
    for x in (
        torch.ones((2, 3) if rank else (3, 2)),
        torch.ones(2).to(torch.int32 if rank else None),
    ):
        dist.set_debug_level(dist.DebugLevel.OFF)
        broadcast_and_meet(x)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with pytest.raises(ringcomm.MismatchError):
            broadcast_and_meet(x)


@on_ranks(1)
def test_a_bad_argument_is_a_runtime_error_too(rank, size):
    x = torch.ones(1)
    for kind, call, *arguments in [
        (ValueError, dist.all_gather, [x, x], x),
        (ValueError, dist.all_gather, [torch.ones(2)], x),
        (ValueError, dist.broadcast, x, 5),
        (ValueError, dist.isend, x, 0, None, -1),
        (ValueError, dist.all_reduce, x, dist.ReduceOp.BAND),
        (TypeError, dist.all_reduce, x, dist.ReduceOp.BAND),
        (TypeError, dist.broadcast, x.to_sparse(), 0),
        (TypeError, dist.group.WORLD.allreduce),
        (TypeError, dist.group.WORLD.allreduce, [None]),
        (TypeError, dist.group.WORLD.broadcast, [[1.5]]),
        (TypeError, dist.group.WORLD.allgather, [[None]], [x]),
    ]:
        with pytest.raises(RuntimeError) as caught:
            call(*arguments)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)  # as a Pool passes it on
    assert count_ranks() == size


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_ranks_that_use_different_groups_are_told_which(rank, size, later):
    rows = dist.new_group(timeout=BRIEF, group_desc="rows")
    columns = dist.new_group(group_desc="columns")
    work = dist.all_reduce(torch.ones(1), group=columns, async_op=True) if rank else None
    dist.barrier()
    if rank:
        return work.wait()
    with pytest.raises(
        RuntimeError, match=r"(?s)group '1' \(rows\): Timed.*of group '2' \(columns"
    ):
        dist.all_reduce(torch.ones(1), group=rows, async_op=later).wait()
    return count_ranks(columns)


@pytest.mark.parametrize("backend", ["gloo", "ringcomm"])
@on_ranks(1, backend=None)
def test_a_rank_that_waits_in_gloos_place_names_the_variable(rank, size, backend):
    ringcomm.torch.replace_gloo()
    for rank in range(2):
        with pytest.raises(dist.DistStoreError) as caught:
            join(rank, 2, backend, timeout=0.05, name=f"store {rank}")
        assert ("RINGCOMM_REPLACE_GLOO" in str(caught.value)) == (backend == "gloo")


@on_ranks(2, backend=None)
def test_serves(rank, size):
    assert not ringcomm.torch.serves()
    join(rank, size, "gloo")
    assert not ringcomm.torch.serves()
    assert ringcomm.torch.serves(dist.new_group([1], backend="ringcomm")) == (rank == 1)
    ringcomm.torch.replace_gloo()
    assert ringcomm.torch.serves(dist.new_group())


def test_torch_still_has_the_functions_that_are_known_by_their_frames():
    for owner, names in private.CALLERS.items():
        for name in names:
            function = getattr(pkgutil.resolve_name(owner), name)
            assert getattr(function, "__wrapped__", function).__code__.co_name == name


@on_ranks(1)
def test_torchs_functions_are_told_from_their_frames(rank, size):
    group, seen, x = dist.group.WORLD, [], torch.ones(1)
    group.rank = lambda: 1
    group.send = group.recv = lambda *_: seen.append(private.caller(1))
    for call in dist.send, dist.recv, dist.isend, dist.irecv, lambda *_: group.send():
        call(x, 0)
    assert {site[0].co_filename for site, *_ in seen} == {__file__}
    assert [each[1:] for each in seen] == [(True, True)] * 2 + [(True, False)] * 2 + [
        (False, False)
    ]
