"""A sample sort, whose all-to-all is uneven."""

import numpy as np

import ringcomm

group = ringcomm.sync.connect()
n = group.world_size


def data(rank):
    return np.random.default_rng(rank).exponential(1 + rank, 1000 + 50000 * rank)


x = np.sort(data(group.rank))
samples = group.all_gather(x[np.linspace(0, len(x) - 1, n).astype(int)])
cuts = np.searchsorted(x, np.sort(samples, axis=None)[n::n])
y = np.sort(np.concatenate(group.all_to_all(np.split(x, cuts))))
start = group.exscan(len(y))
assert np.array_equal(y, np.sort(np.concatenate([*map(data, range(n))]))[start : start + len(y)])
print("ok")
