"""As a suite of transfers runs: each case has new processes on one port, which just return."""

import torch
import torch.distributed as dist
from common import free_port, report
from tensordict import TensorDict, lazy_stack


def nested(seed):
    torch.manual_seed(seed)
    inner = {"weights": torch.rand(2, 300, 50), "steps": torch.randint(9, (2, 1))}
    return TensorDict({"reward": torch.rand(2), "model": inner}, [2])


def stacked(seed):
    return lazy_stack([nested(seed), nested(seed + 2).set("extra", torch.rand(2, 3))])


def blocking(rank, data):
    data.send(0) if rank else data.recv(1)


def hashed_tags(rank, data):
    data.send(0, pseudo_rand=True) if rank else data.recv(1, pseudo_rand=True)


def started(rank, data):
    data.isend(0) if rank else data.irecv(1)


def waited_for_later(rank, data):
    if rank:
        data.send(0)
    else:
        for work in data.irecv(1, return_premature=True):
            work.wait()


def reduced(rank, data):
    mine = data.clone()
    data.reduce(0, op=dist.ReduceOp.SUM, async_op=True)
    if rank:  # Gloo overwrites the inputs off the root
        data.update_(mine)


def work(rank, port, case, make, results):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    case(rank, data := make(rank))
    parts = data.unbind(0)
    results[rank] += sum(x.double().sum() for part in parts for x in part.values(True, True))
    report(results[rank])


if __name__ == "__main__":
    port, results = free_port(), torch.zeros(2, dtype=torch.float64).share_memory_()
    cases = [(case, nested) for case in (blocking, hashed_tags, started, waited_for_later, reduced)]
    for case, make in [*cases, (blocking, stacked), (started, stacked)]:
        torch.multiprocessing.spawn(work, (port, case, make, results), 2)
