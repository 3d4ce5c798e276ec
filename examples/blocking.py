"""The blocking API, on processes that the script starts itself.

python examples/blocking.py
"""

import numpy as np

import ringcomm

values = np.arange(1000.0)


def variance(group: ringcomm.sync.ProcessGroup) -> float:
    mine = np.array_split(values, group.world_size)[group.rank]
    count, total, squares = group.all_reduce(np.array([len(mine), mine.sum(), mine @ mine]))
    return float(squares / count - (total / count) ** 2)


print(ringcomm.spawn(variance, 3), "numpy says", values.var())
