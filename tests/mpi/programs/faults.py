"""MPI programs that go wrong, or seem to. The tests find their lines by the comments."""

import os
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, last = world.rank, world.rank == world.size - 1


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


globals()[sys.argv[1]]()
