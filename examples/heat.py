"""Heat spreads over a plate, of which each rank has a tile. Rank 0 draws it in heat.png.

ringcomm run -n 4 examples/heat.py
"""

import struct
import zlib
from pathlib import Path

import numpy as np

import ringcomm
from ringcomm.parallel import Grid

SIZE, STEPS = 240, 400


def start() -> np.ndarray:
    """A hot ring and a hotter bar. The border is one cell wide, and stays cold."""
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
    ring, bar = abs(np.hypot(x, y) - 0.6) < 0.06, (abs(x - y) < 0.08) & (abs(x + y) < 0.5)
    return np.pad(ring + 2.0 * bar, 1)


def step(u: np.ndarray) -> None:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])


def tile(grid: Grid, rank: int, halo: int) -> tuple[slice, ...]:
    """The rows and columns that `rank` has, and `halo` more on each side."""
    return tuple(
        slice(1 + SIZE * at // parts - halo, 1 + SIZE * (at + 1) // parts + halo)
        for at, parts in zip(grid.coordinates(rank).values(), grid.sizes.values(), strict=True)
    )


def draw(plate: np.ndarray, path: Path) -> None:
    """A PNG, from black through red and yellow to white."""
    colours = np.clip(3 * plate[..., None] / plate.max() - [0, 1, 2], 0, 1)
    rows = np.pad((255 * colours).astype("u1").reshape(len(plate), -1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBBBB", *plate.shape[::-1], 8, 2, 0, 0, 0)
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND":
            file.write((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4))


with ringcomm.sync.connect() as group:
    grid, plate = Grid.balanced(group.world_size, "y", "x"), start()
    (up, down), (left, right) = grid.shift(group.rank, "y"), grid.shift(group.rank, "x")
    u = plate[tile(grid, group.rank, halo=1)].copy()
    for _ in range(STEPS):
        group.sendrecv(u[1, 1:-1], up, down, out=u[-1, 1:-1])
        group.sendrecv(u[-2, 1:-1], down, up, out=u[0, 1:-1])
        group.sendrecv(u[1:-1, 1], left, right, out=u[1:-1, -1])
        group.sendrecv(u[1:-1, -2], right, left, out=u[1:-1, 0])
        step(u)
    hottest = group.all_reduce(u[1:-1, 1:-1].max(), "max")
    if tiles := group.gather_v(u[1:-1, 1:-1]):
        for rank, each in enumerate(tiles):
            plate[tile(grid, rank, halo=0)] = each
        draw(plate, Path("heat.png"))
        print(f"{grid}: after {STEPS} steps the hottest cell is at {hottest:.6f}; see heat.png")
