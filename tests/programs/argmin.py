"""MINLOC of one value and of many, structured dtypes, and a sum of objects."""

from collections import Counter

import numpy as np

import ringcomm

group = ringcomm.sync.connect()
n, rank = group.world_size, group.rank
assert group.all_reduce_object((abs(rank - 1.2), rank), min)[1] == 1
values = np.random.default_rng(0).random((n, 100))
x = np.zeros(100, np.dtype([("v", "f8"), ("i", "i4")], align=True))
x["v"], x["i"] = values[rank], rank
group.all_reduce(x, lambda a, b: np.where(b["v"] < a["v"], b, a))
assert (x["i"] == values.argmin(0)).all()
particles = np.zeros(2, [("id", "i8"), ("pos", "f4", 3)])
particles["id"] = rank
assert (group.all_gather(particles)["id"].ravel() == np.repeat(range(n), 2)).all()
assert group.all_reduce_object(Counter(a=1)) == Counter(a=n)
print("ok")
