"""MPI programs that go wrong, or seem to. The tests find their lines by the comments."""

import os
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = int(os.environ["RANK"])  # asking `world` would make the rank join
last = rank == int(os.environ["WORLD_SIZE"]) - 1


def collective_mismatch():
    world.Allreduce(MPI.IN_PLACE, np.ones(4, int if last else float))  # mismatch


def message_mismatch():
    world.Send(np.ones(4, int), 0) if last else world.Recv(np.ones(4))  # misfit


def exception():
    world.bcast(1 / (not last), root=1)  # exception


def killed():
    world.Barrier()
    os.kill(os.getpid(), signal.SIGKILL) if last else world.recv()  # killed


def abort():
    world.Abort(7) if last else time.sleep(60)  # abort


def deadlock():
    twin = world.Dup()
    if rank == 0:
        MPI.Request.Waitany([twin.irecv(source=2)])  # first
    elif rank == 1:
        world.Barrier()  # second
    else:
        world.Ssend(np.ones(1), 1)  # third


def slow_thread():
    if last:
        threading.Timer(4, world.send, ("late", 0)).start()
        assert world.recv() == "late"
    else:
        world.send(world.recv(), 1)


def pair_of_three():
    world.irecv(tag=9)  # which the third rank could end, but which nobody waits for
    time.sleep(60) if last else world.recv(source=1 - rank, tag=0)  # pair


def slow_op():
    delays = iter([0 if rank else 4])
    slow = MPI.Op.Create(lambda *_: time.sleep(next(delays, 0)))
    request = world.Iallreduce(MPI.IN_PLACE, np.ones(1), slow)
    assert rank or world.recv() == "late"  # meanwhile a worker of this rank runs the op
    request.Wait()
    world.send("late", 0 if last else MPI.PROC_NULL)


def early_finalize():
    MPI.Finalize() if last else world.recv()  # left


globals()[sys.argv[1]]()
