"""GPU tensors given to the backend, on the rig or with Gloo in NCCL's place."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from tests.gpu.stand_in import LIBRARY, carried, gpu, install, on_gpu
from tests.torch.nursery import join, on_ranks
from tests.torch.test_calls import exercise


def join_with_gpus(rank, size, backend="ringcomm"):
    cards = install()
    dist.distributed_c10d.has_torch_function = lambda _: False  # as for real CUDA tensors
    join(rank, size, backend)
    return cards


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2, backend=None)
def test_a_mixed_backend_string_keeps_the_gpu_library(rank, size, later):
    cards = join_with_gpus(rank, size, "cpu:ringcomm,cuda:nccl")
    for case in range(12):
        exercise(rank, size, later, case, on_gpu)
    dist.all_reduce(on_cpu := torch.ones(1))
    assert on_cpu == size
    assert dist.group.WORLD.gpu_route == LIBRARY
    assert carried(cards, 1 - rank, rank)
    dist.destroy_process_group()


@on_ranks(2, backend=None, quiet=False)
def test_in_gloos_place_the_gpu_library_moves_bytes(rank, size):
    ringcomm.torch.replace_gloo()
    cards = join_with_gpus(rank, size, "gloo")
    for case in range(12):
        exercise(rank, size, False, case, on_gpu)
    dist.broadcast(x := gpu([0], torch.int32) if rank else gpu([1.0]), 0)
    assert x.view(torch.float32).item() == 1
    dist.group.WORLD.allreduce(xs := [gpu([rank]), gpu([10])]).wait()
    assert [x.item() for x in xs] == [21, 21]
    assert carried(cards, 1 - rank, rank)
    dist.destroy_process_group()


@on_ranks(3, backend=None)
def test_messages_and_scatters_take_the_gpu_library(rank, size):
    cards = join_with_gpus(rank, size)
    dist.scatter(x := gpu([0]), [gpu([r + 5]) for r in range(size)] if rank == 1 else None, 1)
    assert (x.item(), cards.libraries[0].calls) == (rank + 5, ["alltoall_base"])

    outs = {peer: gpu([0]) for peer in range(size) if peer != rank}
    batch = [dist.P2POp(dist.isend, gpu([10 * rank + peer]), peer) for peer in outs]
    batch += [dist.P2POp(dist.irecv, out, peer) for peer, out in outs.items()]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert all(out.item() == 10 * peer + rank for peer, out in outs.items())

    dist.send(gpu([rank]), (rank + 1) % size)
    assert dist.recv(x) == x.item() == (rank - 1) % size
    assert [carried(cards, (rank - n) % size, rank) for n in (1, 2)] == [[8, 8], [8]]
    dist.barrier()


@on_ranks(2, backend=None)
def test_a_call_on_gpus_keeps_its_own_timeout(rank, size):
    join_with_gpus(rank, size)
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.1)
    if rank:
        with pytest.raises(dist.DistBackendError, match=r"Timed out after 0\.1 s"):
            group.allreduce([gpu([1])], options).wait()
    dist.barrier()


@on_ranks(2, backend=None)
def test_a_message_on_the_gpu_outlives_a_sender_that_just_exits(rank, size):
    join_with_gpus(rank, size)
    if rank:
        dist.send(gpu([7]), 0)
        return
    with pytest.raises(dist.DistNetworkError, match="rank 1 has left"):
        dist.recv(torch.zeros(1), 1, tag=1)
    dist.recv(x := gpu([0]), 1)
    assert x.item() == 7
