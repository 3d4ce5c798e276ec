"""What goes wrong is an exception of torch's kind that names the rank."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringcomm
from ringcomm.engine.progress import Progress
from tests.torch.nursery import die, join, on_ranks, outwait, scratch

PRELOAD = ["torch._dynamo"]
BRIEF = timedelta(seconds=0.3)


def still_works(size):
    dist.all_reduce(x := torch.ones(1))
    assert x == size


@pytest.mark.parametrize("later", [False, True])
@on_ranks(3)
def test_calls_that_disagree(rank, size, later):
    x = torch.ones(4)
    usual = dist.all_reduce, x, dist.ReduceOp.SUM
    for odd in [
        (dist.all_reduce, torch.ones(5), dist.ReduceOp.SUM),
        (dist.all_reduce, x.int(), dist.ReduceOp.SUM),
        (dist.all_reduce, x, dist.ReduceOp.MAX),
        (dist.all_reduce, x.to_sparse(), dist.ReduceOp.SUM),
        (dist.broadcast, x, 0),
    ]:
        call, *arguments = odd if rank == 1 else usual
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match=r"rank 1: .*test_failures.py") as caught:
            call(*arguments, group=dist.new_group(), async_op=later).wait()
        assert isinstance(caught.value, ringcomm.MismatchError)
        assert caught.value.ranks == [1], caught.value
        still_works(size)


@on_ranks(2)
def test_a_message_that_does_not_fit_is_kept(rank, size):
    if rank:
        return dist.send(torch.ones(3), 0)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called send\(float32\[3\]\)"):
        dist.recv(torch.zeros(2), 1)
    dist.recv(x := torch.zeros(3), 1)
    assert x.all()
    return None


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_bad_arguments_leave_the_group_usable(rank, size, later):
    x, ones = torch.ones(4), torch.ones
    for text, call, *arguments in [
        ("expanded", dist.all_reduce, ones(1).expand(4)),
        ("needs integers", dist.all_reduce, x, dist.ReduceOp.BAND),
        ("would be rounded", dist.all_reduce, x.bool(), dist.ReduceOp.AVG),
        ("floating-point", dist.all_reduce, x.int(), dist._make_nccl_premul_sum(0.5)),
        ("cannot do MAX", dist.all_reduce, x.to_sparse(), dist.ReduceOp.MAX),
        ("dense", dist.broadcast, x.to_sparse(), 0),
        ("1 tensors for 2 ranks", dist.all_gather, [x], x),
        ("its entry in the list has 3", dist.all_gather, [ones(3), ones(3)], x),
        ("2 times the input's 4", dist.all_gather_into_tensor, ones(7), x),
        ("2 times the output's 4", dist.reduce_scatter_tensor, x, ones(7)),
        ("do not divide equally", dist.all_to_all_single, ones(3), ones(3)),
        ("do not divide 4 rows", dist.all_to_all_single, x, x, [1, 1], [2, 2]),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            call(*arguments, async_op=later)
    still_works(size)


@on_ranks(4)
def test_every_survivor_hears_of_a_killed_rank(rank, size):
    dist.barrier()
    outwait(rank, size, 2)
    if rank == 2:
        time.sleep(0.2)
        die(rank)
    with pytest.raises(dist.DistNetworkError, match="rank 2") as caught:
        dist.all_reduce(torch.ones(1 << 18))
    assert isinstance(caught.value, dist.DistBackendError)


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(3, quiet=False)
def test_a_rank_killed_in_backward(rank, size, victim):
    layers = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.1)
    for _ in range(2):
        model(torch.ones(200)).sum().backward()
    loss = model(torch.ones(200)).sum()
    dist.barrier()
    outwait(rank, size, victim)
    if rank == victim:
        layers[1].weight.register_hook(lambda _: (time.sleep(0.2), die(rank)))
    with pytest.raises(RuntimeError, match=f"rank {victim}"):
        loss.backward()


@on_ranks(3)
def test_timeouts_name_the_missing_rank(rank, size):
    text = r" Timed out after 0.3 s waiting for rank 1\b"
    limits = [None] * 3 if rank else [BRIEF, BRIEF, None]
    blocking, unattended, monitored = (dist.new_group(timeout=limit) for limit in limits)
    punctual = []
    if rank == 2:  # before rank 0's time starts to run
        for group in blocking, unattended:
            punctual.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        punctual.append(dist.barrier(monitored, async_op=True))
    dist.barrier()
    for work in punctual:
        with pytest.raises(dist.DistBackendError, match=text):
            work.wait()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=text):
            dist.all_reduce(torch.ones(1), group=blocking)
        work = dist.all_reduce(torch.ones(1), group=unattended, async_op=True)
        with pytest.raises(RuntimeError, match=text):
            work.get_future().wait()
        assert not work.is_success()
        assert isinstance(work.exception(), TimeoutError)
        with pytest.raises(dist.DistBackendError, match=text):
            monitored.monitored_barrier(BRIEF)
    still_works(size)


@on_ranks(2)
def test_a_wait_that_times_out_leaves_the_call_running(rank, size):
    x = torch.full([1], float(rank))
    if rank == 0:
        work = dist.irecv(x, 1)
        with pytest.raises(dist.DistBackendError, match=r"waiting for rank 1 in recv\(src=1"):
            work.wait(BRIEF)
        assert not work.is_completed()
    dist.barrier()
    if rank:
        dist.send(x, 0)
    else:
        work.get_future().wait()
    assert x == 1


@on_ranks(2)
def test_the_time_of_an_irecv_runs_from_its_wait(rank, size):
    group = dist.new_group(timeout=BRIEF)
    if rank == 0:
        standing, patient, unanswered = (dist.irecv(torch.zeros(1), 1, group, n) for n in range(3))
    time.sleep(0.5)
    if rank:
        dist.send(torch.ones(1), 0, group, 0)
    dist.barrier()
    if rank:
        time.sleep(0.5)
        dist.send(torch.ones(1), 0, group, 1)
    else:
        assert standing.result()[0] == 1
        assert patient.wait(timedelta(seconds=30))
        with pytest.raises(dist.DistBackendError, match=r"Timed out after .* waiting for rank 1"):
            unanswered.wait()
        assert unanswered.is_completed()
    dist.barrier()


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_a_handler_that_saves_a_checkpoint_runs_after_the_collective(rank, size, later):
    def save(*_):
        saved.append(x.item())

    def block(*args, original=Progress.block):
        Progress.block = original
        signal.raise_signal(signal.SIGTERM)
        os.kill(pids[1], signal.SIGUSR1)
        return original(*args)

    x, saved, told, pids = torch.ones(1), [], [], [0, 0]
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, lambda *_: told.append(True))
    dist.all_gather_object(pids, os.getpid())
    Progress.block = Progress.block if rank else block  # the signal comes while rank 0 waits
    while rank and not told:
        time.sleep(0.01)
    if work := dist.all_reduce(x, async_op=later):
        work.wait()
    assert saved == [2] * (rank == 0)
    assert signal.getsignal(signal.SIGTERM) is save


@on_ranks(2)
def test_an_interrupted_wait_leaves_the_call_running(rank, size):
    x = torch.ones(1)
    if rank == 0:
        work = dist.irecv(x, 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            work.wait()
    dist.barrier()
    if rank:
        dist.send(x + 1, 0)
    else:
        assert work.get_future().wait()[0] == 2


@on_ranks(2)
def test_abort_ends_calls_on_every_rank(rank, size):
    group = dist.new_group()
    dist.barrier()
    if rank:
        threading.Timer(0.3, group.abort).start()
    with pytest.raises(dist.DistBackendError, match="rank 1 aborted the group"):
        dist.recv(torch.ones(1), 1 - rank, group=group)
    still_works(size)


@on_ranks(1, backend=None)
def test_ranks_that_never_join_are_named(rank, size):
    with pytest.raises(dist.DistStoreError, match="waiting for ranks 1, 2 to join"):
        join(0, 3, timeout=0.2)
    with pytest.raises(dist.DistStoreError, match="waiting for rank 0 to join"):
        join(1, 3, timeout=0.2, name="other")


@on_ranks(2, exits={0: 1}, quiet=False)
def test_a_rank_that_raises_tells_the_others_why(rank, size):
    outwait(rank, size, 0)
    if rank == 0:
        raise KeyError("the reason")
    with pytest.raises(dist.DistBackendError, match=r"rank 0 .*KeyError: 'the reason'"):
        dist.barrier()


@on_ranks(2)
def test_rank_0_need_not_wait_for_the_others_to_leave(rank, size):
    dist.barrier()
    while rank and not (scratch() / "left").exists():
        time.sleep(0.01)
    dist.destroy_process_group()
    (scratch() / "left").touch()


@on_ranks(2)
def test_torchs_breakpoint_lengthens_the_timeout(rank, size):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.05))
    time.sleep(0.3 * rank)
    dist.breakpoint(rank=size)  # nobody stops, but all meet at its barrier


@on_ranks(2)
def test_a_groups_timeout_can_be_changed(rank, size):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    if rank:
        with pytest.raises(dist.DistBackendError, match=r"Timed out after 0\.1 s"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


@pytest.mark.parametrize("strict", ["0", "1"])
@on_ranks(2, backend=None)
def test_strict_also_compares_shapes(rank, size, strict):
    os.environ["RINGCOMM_STRICT"] = strict
    join(rank, size)
    x = torch.ones((3, 2) if rank else (2, 3))
    for call in dist.all_reduce, lambda x, group: dist.broadcast(x, 0, group):
        group = dist.new_group()
        if strict == "1":
            with pytest.raises(ringcomm.MismatchError):
                call(x, group=group)
        else:
            call(x, group=group)
    with pytest.raises(ringcomm.MismatchError):  # which needs no strictness
        dist.broadcast(x.int() if rank else x, 0, dist.new_group())
    still_works(size)
