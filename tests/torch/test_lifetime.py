"""A group lasts as long as anything can use it, and nothing of it lasts longer."""

import gc
import os
import signal
import socket
import threading
import time
from datetime import timedelta
from multiprocessing.util import Finalize
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from ringcomm.support import system
from ringcomm.torch import bootstrap
from tests.torch.nursery import join, on_ranks, outwait, scratch
from tests.torch.test_starting import count_ranks, python


def join_on(port, rank, size):
    dist.init_process_group(
        "ringcomm", f"tcp://127.0.0.1:{port}", timedelta(seconds=30), size, rank
    )
    return dist.distributed_c10d._get_default_store().add(f"visits of {rank}", 1)


def wait_for(name):
    while not (scratch() / name).exists():
        time.sleep(0.005)


@on_ranks(2)
def test_a_thread_and_a_finalizer_that_outlast_a_forked_rank(rank, size):
    """Python prints their errors, which fails the test."""

    def late():
        threading.main_thread().join()
        assert count_ranks() == size

    Finalize(None, count_ranks, exitpriority=-5)
    threading.Thread(target=late).start()


@pytest.mark.frameworks
def test_a_checkpoint_that_is_under_way_when_the_ranks_return(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import atexit, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

def main(rank, folder):
    atexit.register(dist.barrier)
    dist.init_process_group("ringcomm", f"file://{folder}/store", rank=rank, world_size=2)
    state = {f"w{n}": torch.ones(100_000) for n in range(30)}
    dcp.async_save(state, checkpoint_id=f"{folder}/last")

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
""")
    assert "Traceback" not in python(script, tmp_path).stderr
    assert (tmp_path / "last" / ".metadata").exists()


@pytest.mark.parametrize("late", [None, 0, 1])
def test_each_group_on_a_port_has_an_empty_store(nursery, late):
    with system.reserved_port() as port:
        use_one_port(nursery, port=port, late=late)


@on_ranks(2, backend=None)
def use_one_port(rank, size, port, late):
    for _ in range(2 if late is not None else 3):
        assert join_on(port, rank, size) == 1
        assert count_ranks() == size
        time.sleep(0.3 * (rank == late))
        dist.destroy_process_group()
    assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert threading.active_count() == 1


def test_rank_0_keeps_a_store_that_a_quicker_rank_has_only_just_reached(nursery):
    with system.reserved_port() as port:
        destroy_as_a_peer_reaches_the_store(nursery, port=port)


@on_ranks(2, backend=None)
def destroy_as_a_peer_reaches_the_store(rank, size, port):
    def slowly(*args):
        (scratch() / "connected").touch()
        time.sleep(0.1)
        return await_reply(*args)

    join_on(port, rank, size)
    assert count_ranks() == size
    await_reply, bootstrap._await_reply = bootstrap._await_reply, slowly
    bootstrap._REJOINS_IN = 30
    if rank == 0:
        wait_for("connected")
    dist.destroy_process_group()
    assert join_on(port, rank, size) == 1
    assert count_ranks() == size


@on_ranks(2, backend=None)
def test_no_key_is_left_in_a_store_of_the_users_own(rank, size):
    store = dist.FileStore(str(scratch() / "store"), size)
    for _ in range(2):
        dist.init_process_group("ringcomm", store=store, rank=rank, world_size=size)
        assert count_ranks() == size
        dist.destroy_process_group()
    assert [key for key in store.list_keys() if "ringcomm" in key] == []


@pytest.mark.parametrize("busy", [0, 1])
@on_ranks(3)
def test_destroying_does_not_wait_for_a_busy_rank(rank, size, busy):
    others = dist.new_group([busy, 2])
    assert count_ranks() == size
    outwait(rank, size, 1 - busy)
    if rank == 1 - busy:
        dist.destroy_process_group()
        assert threading.active_count() == 1
        (scratch() / "destroyed").touch()
    else:
        wait_for("destroyed")
        assert count_ranks(others) == 2


@on_ranks(3, backend=None)
def test_rank_0_leaves_before_it_has_talked_to_anyone(rank, size):
    """Its server closes with it, before the tick at which it would have told the others."""
    with mock.patch("ringcomm.rendezvous.server._TICK", 1000):
        join(rank, size)
    if rank == 0:
        dist.destroy_process_group()
        (scratch() / "destroyed").touch()
        return
    wait_for("destroyed")
    x = torch.tensor(rank)
    dist.send(x, 2) if rank == 1 else dist.recv(x, 1)
    assert x == 1
    with pytest.raises(dist.DistNetworkError, match="rank 0 has left"):
        dist.recv(x, 0)


@on_ranks(2)
def test_destroying_does_not_wait_for_a_stopped_rank(rank, size):
    dist.broadcast(pid := torch.tensor(os.getpid()), 1)
    if rank:
        return os.kill(os.getpid(), signal.SIGSTOP)
    while (peer := psutil.Process(int(pid))).status() != psutil.STATUS_STOPPED:
        time.sleep(0.005)
    dist.destroy_process_group()
    return peer.resume()


@pytest.mark.parametrize("backend", ["ringcomm", "gloo"])
@on_ranks(1, backend=None)
def test_a_group_of_one_starts_no_thread_and_opens_no_socket(rank, size, backend):
    ringcomm.torch.replace_gloo()
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    with (
        mock.patch.object(socket.socket, "__init__", side_effect=AssertionError),
        mock.patch.object(threading.Thread, "start", side_effect=AssertionError),
    ):
        with mock.patch("ringcomm.torch.runtime.torch") as seen:
            seen.cuda.is_available.return_value = backend == "gloo"
            join(rank, size, backend)
        assert ringcomm.torch.serves()
        for group in None, dist.new_group():
            x, whole = torch.arange(2e6).view(-1, 2).t(), torch.zeros(2, 10**6)
            future = dist.all_reduce(x, dist.ReduceOp.AVG, group, async_op=True).get_future()
            assert torch.equal(future.wait()[0].t().flatten(), torch.arange(2e6))
            dist.all_gather_into_tensor(whole, x, group, async_op=True).wait()
            assert torch.equal(whole, x)
            dist.all_gather_object(objects := [None], "text", group)
            assert objects == ["text"]
            dist.barrier(group)
        dist.group.WORLD.commit()
        with pytest.raises(ringcomm.RendezvousError, match="one rank"):
            ringcomm.torch.regroup(min_size=2)
        ringcomm.torch.regroup()
        assert count_ranks() == 1
        dist.destroy_process_group()
    del group
    gc.collect()
    assert me.num_fds() == before[0]
    assert me.num_threads() == before[1]


@on_ranks(1, backend=None)
def test_in_gloos_place_a_rank_that_is_alone_takes_gpu_tensors(rank, size):
    from tests.gpu.stand_in import gpu, on_gpu
    from tests.torch.test_gpu_route import exercise, join_with_gpus

    ringcomm.torch.replace_gloo()
    join_with_gpus(rank, size, "gloo")
    for case in range(4):
        exercise(rank, size, case % 2, case, on_gpu)
    sent = dist.isend(gpu([7]), 0)
    dist.irecv(x := gpu([0]), 0).wait()
    sent.wait()
    dist.all_reduce(x, group=dist.new_group())
    assert x.item() == 7
    assert dist.group.WORLD.gpu_route.startswith("staged")
    dist.destroy_process_group()
    assert threading.active_count() == 1


@on_ranks(1)
def test_a_rank_that_is_alone_sends_to_itself(rank, size):
    sent = dist.isend(x := torch.arange(2e6), 0)
    dist.irecv(y := torch.zeros(10**6, 2).t(), 0).get_future().wait()
    sent.wait()
    assert torch.equal(y.flatten(), x)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.05))
    with pytest.raises(dist.DistBackendError, match="Timed out"):
        dist.irecv(y, 0).wait()
    dist.destroy_process_group()
    assert threading.active_count() == 1


@pytest.mark.frameworks
def test_nothing_is_loaded_until_it_is_needed_and_a_forked_rank_loads_nothing(tmp_path):
    script = """
import os, sys, torch.distributed as dist, ringcomm.torch
ringcomm.torch.replace_gloo()
assert "ringcomm.engine" not in sys.modules
ringcomm.torch.serves()
assert not {"ringcomm.rendezvous.commands", "decimal", "zoneinfo"} & sys.modules.keys()
child, loaded = os.fork(), set(sys.modules)
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(not child), world_size=2)
dist.barrier()
dist.destroy_process_group()
os.write(1, f"{sys.modules.keys() - loaded}".encode())
os.waitpid(child or os._exit(0), 0)
"""
    assert python("-c", script, tmp_path).stdout == "set()set()"


def destroy_in_the_middle_of_a_call(rank, size):
    def destroy(*_):
        time.sleep(0.1)  # until the engine's thread waits for the lock
        dist.destroy_process_group()

    if rank == size - 1:
        dist.irecv(torch.zeros(1), 0) if size == 1 else dist.barrier(async_op=True)
        signal.signal(signal.SIGTERM, destroy)
        dist.group.WORLD._comm.execute(signal.raise_signal, signal.SIGTERM)
        assert not dist.is_initialized()
    outwait(rank, size, 0)


@on_ranks(2)
def test_a_signal_handler_may_destroy_the_group(rank, size):
    destroy_in_the_middle_of_a_call(rank, size)


@on_ranks(1)
def test_a_signal_handler_may_destroy_a_group_of_one(rank, size):
    destroy_in_the_middle_of_a_call(rank, size)
