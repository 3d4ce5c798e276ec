"""A rank that runs out of file descriptors is the one to be named."""

import contextlib
import os

import pytest

from ringcomm import PeerLostError
from tests.processes import Job, Mode, assert_blames, done, failure, hear, release

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def descriptors_left(spare):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(held.pop())
    try:
        yield
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("dialler", [0, 1], ids=["accepting", "dialling"])
@pytest.mark.parametrize(("backend", "spare"), [("tcp", 0), *(("cpu", n) for n in range(4))])
def test_whichever_step_of_connecting_fails(backend, spare, dialler):
    """Shared memory takes several: a socket, the memory of both ends, and copies to map it."""

    async def body(group, line):
        await done(group.commit())
        with descriptors_left(spare) if group.rank == 1 else contextlib.nullcontext():
            line.say()
            line.hear()
            if group.rank == dialler:
                return await failure(group.recv, 1 - dialler)
            return await failure(group.recv_any)

    with Job(Mode(backend, blocking=False)) as job:
        ranks = job.ranks(3, body)
        hear(ranks)
        release(ranks)
        assert_blames(hear(ranks), PeerLostError, [1], "ran out of file descriptors", "ulimit")
