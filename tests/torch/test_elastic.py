"""Going on after a rank is lost."""

import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from tests.torch.nursery import die, join, on_ranks, outwait
from tests.torch.test_starting import count_ranks, python


def lose(rank, size, victim):
    dist.barrier()
    outwait(rank, size, victim)
    if rank == victim:
        die(rank)
    with pytest.raises(dist.DistNetworkError, match=f"rank {victim}"):
        count_ranks()


def test_the_example_outlives_rank_0_and_takes_in_its_replacement():
    flags = "-n", 3, "--min-ranks", 2, "--max-restarts", 1
    output = python("-m", "ringcomm", "run", *flags, "examples/elastic_ddp.py").stdout
    assert output.count("lost a rank at step 30") == 2
    assert sorted(re.findall(r"now rank (\d of \d)", output)) == [
        *("0 of 2", "0 of 3", "1 of 2", "1 of 3")
    ]
    endings = re.findall(r"learned (.*), checksum (\w+)", output)
    assert endings == [("[1.0, 2.0, 3.0]", endings[0][1])] * 3


@pytest.mark.parametrize("victim", [0, 2])
@on_ranks(3)
def test_survivors_make_a_group_of_their_own(rank, size, victim):
    lose(rank, size, victim)
    survivors = [each for each in range(size) if each != victim]
    assert count_ranks(dist.new_group(survivors, use_local_synchronization=True)) == 2
    with pytest.raises(dist.DistNetworkError, match=f"rank {victim}"):
        count_ranks(dist.new_group())


@pytest.mark.parametrize("backend", ["ringcomm", "gloo"])
@on_ranks(3, backend=None)
def test_regroup_renumbers_the_default_group(rank, size, backend):
    if backend == "gloo":
        ringcomm.torch.replace_gloo()
    join(rank, size, backend)
    old = dist.new_group([0, 2])
    lose(rank, size, 1)
    with pytest.raises(dist.DistNetworkError, match="Timed out waiting for"):
        ringcomm.torch.regroup(3, timeout=0.1)
    for _ in range(2):
        ringcomm.torch.regroup(2)
        assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
        assert dist.get_backend() == backend
        dist.all_reduce(x := torch.ones(1 << 20), async_op=True).get_future().wait()
        assert (
            x.min()
            == count_ranks(dist.new_group())
            == count_ranks(dist.new_group(backend="gloo"))
            == 2
        )
    with pytest.raises(dist.DistBackendError, match="regrouped"):
        old.allreduce([torch.ones(1)]).wait()
    dist.destroy_process_group()


@on_ranks(2)
def test_the_store_after_a_regroup(rank, size):
    ringcomm.torch.regroup()
    store = dist.group.WORLD.get_group_store()
    assert not store.check(["a"])
    dist.barrier()
    store.set("a", "b") if rank else store.wait(["a"], timedelta(seconds=30))
    store.add("n", 2)
    dist.barrier()
    assert (store.get("a"), store.get("n"), store.check(["a", "n"])) == (b"b", b"4", True)
    assert store.compare_set(key := f"own {rank}", "", "x") == b"x"
    assert store.compare_set(key, "y", "z") == b"x"
    assert store.delete_key(key)
    assert not store.check([key])
    dist.barrier()


@on_ranks(1, backend="gloo")
def test_regroup_needs_our_default_group(rank, size):
    with pytest.raises(dist.DistBackendError, match="default group that ringcomm serves"):
        ringcomm.torch.regroup()


@on_ranks(3)
def test_regroup_leaves_a_straggler_out(rank, size):
    if rank == 1:
        with pytest.raises(dist.DistNetworkError, match="rank 1"):
            dist.recv(torch.ones(1), 0)
    else:
        ringcomm.torch.regroup(exclude=[1])
        assert count_ranks() == 2
