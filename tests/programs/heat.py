"""A 2-D heat stencil on a Cartesian grid, whose column halos are not contiguous."""

import numpy as np

import ringcomm
from ringcomm.parallel import Grid

N, STEPS = 64, 300


def step(u):
    u[1:-1, 1:-1] += 0.2 * (
        u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    )


group = ringcomm.sync.connect()
grid = Grid.balanced(group.world_size, "y", "x")
i, j = grid.coordinates(group.rank).values()
up, down = grid.shift(group.rank, "y")
left, right = grid.shift(group.rank, "x")
full = np.pad(np.random.default_rng(0).random((N, N)), 1)
h, w = N // grid.sizes["y"], N // grid.sizes["x"]
u = full[i * h : (i + 1) * h + 2, j * w : (j + 1) * w + 2].copy()
for _ in range(STEPS):
    group.sendrecv(u[1, 1:-1], up, down, out=u[-1, 1:-1])
    group.sendrecv(u[-2, 1:-1], down, up, out=u[0, 1:-1])
    group.sendrecv(u[1:-1, 1], left, right, out=u[1:-1, -1])
    group.sendrecv(u[1:-1, -2], right, left, out=u[1:-1, 0])
    step(u)
for _ in range(STEPS):
    step(full)
assert np.array_equal(u[1:-1, 1:-1], full[1 + i * h : 1 + (i + 1) * h, 1 + j * w : 1 + (j + 1) * w])
print("ok")
