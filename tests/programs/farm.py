"""A task farm: any source, any tag, and dataclass results of unknown size."""

from dataclasses import dataclass

import numpy as np

import ringcomm


@ringcomm.register_type
@dataclass
class Result:
    task: int
    values: np.ndarray
    seen: set


WORK, STOP = 1, 2
group = ringcomm.sync.connect()
if group.rank == 0:
    todo, done, busy = list(range(40)), {}, group.world_size - 1
    while busy:
        worker, result = group.recv_any_object()
        if result:
            done[result.task] = result
        if todo:
            group.send_object(todo.pop(), worker, WORK)
        else:
            group.send_object(None, worker, STOP)
            busy -= 1
    assert all(len(done[t].values) == 1000 * t and done[t].seen == {t} for t in range(40))
else:
    group.send_object(None, 0)
    while group.probe(0).tag == WORK:
        task = group.recv_object(0, WORK)
        group.send_object(Result(task, np.ones(1000 * task), {task}), 0)
print("ok")
