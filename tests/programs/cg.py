"""A conjugate gradient with distributed rows, which reduces scalars."""

import numpy as np

import ringcomm

group = ringcomm.sync.connect()
N = 203
A = 2.01 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)
b = np.random.default_rng(0).random(N)
rows = np.array_split(np.arange(N), group.world_size)[group.rank]
mine, x, r, p = A[rows], np.zeros(len(rows)), b[rows], b[rows]
old = group.all_reduce(r @ r)
for _ in range(1000):
    product = mine @ np.concatenate(group.all_gather_v(p))
    alpha = old / group.all_reduce(p @ product)
    x += alpha * p
    r -= alpha * product
    new = group.all_reduce(r @ r)
    if group.all_reduce(new < 1e-20, "min"):
        break
    p, old = r + new / old * p, new
assert np.allclose(x, np.linalg.solve(A, b)[rows])
print("ok")
