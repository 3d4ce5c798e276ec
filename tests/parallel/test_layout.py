"""megatron_groups.json holds what megatron-core 0.16.1 builds for each layout."""

import json
import random
from pathlib import Path

import pytest

from ringcomm.errors import ConfigurationError
from ringcomm.parallel import Grid, ParallelLayout
from ringcomm.parallel.layout import FIELDS

MEGATRON = json.loads(Path(__file__).with_name("megatron_groups.json").read_text())


@pytest.mark.parametrize("case", MEGATRON, ids=lambda case: str(case["args"]))
def test_every_field_equals_megatrons(case):
    layout = ParallelLayout(case["world"], **case["args"])
    assert {field: layout.ranks(field) for field in FIELDS} == case["groups"]


def test_the_first_axis_varies_fastest():
    grid = Grid(tp=2, dp=3)
    assert grid.ranks("tp") == [[0, 1], [2, 3], [4, 5]]
    assert grid.ranks("dp") == [[0, 2, 4], [1, 3, 5]]
    assert grid.ranks("dp", "tp") == grid.ranks("tp-dp") == [[0, 1, 2, 3, 4, 5]]
    assert grid.coordinates(5) == {"tp": 1, "dp": 2}


@pytest.mark.parametrize("seed", range(20))
def test_a_group_is_the_ranks_that_agree_on_the_other_axes(seed):
    rng = random.Random(seed)
    grid = Grid(**{axis: rng.randint(1, 3) for axis in "abcd"})
    axes = rng.sample("abcd", rng.randint(0, 4))
    expected = {}
    for rank in range(grid.world_size):
        others = tuple(at for axis, at in grid.coordinates(rank).items() if axis not in axes)
        expected.setdefault(others, []).append(rank)
    assert grid.ranks(*axes) == list(expected.values())


def test_order_may_differ_and_leave_out_unused_axes():
    layout = ParallelLayout(8, tp=2, pp=2, order="tp-pp-dp")
    assert layout.ranks("dp") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert layout.ranks("pp") == [[0, 2], [1, 3], [4, 6], [5, 7]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"tp": 2, "pp": 4},
            r"world_size = 12 is not a multiple of tp \* cp \* pp = 2 \* 1 \* 4 = 8",
        ),
        ({"tp": 2, "ep": 4}, r"etp \* ep \* pp = 2 \* 4 \* 1 = 8"),
        ({"tp": 0}, "tp must be an integer from 1"),
        ({"cp": 4, "hcp": [2, 3]}, r"cp = 4, but 2 \* 3 = 6"),
        ({"optimizer_instances": 5}, r"dp \* cp = 12 is not a multiple of optimizer_instances = 5"),
        ({"ep": 4, "optimizer_instances": 2}, "edp = 3 is not a multiple"),
        ({"pp": 2, "order": "tp-dp"}, "pp = 2, but order='tp-dp' leaves it out"),
        ({"order": "tp-xp-dp"}, "must name each of"),
        ({"pp": 2, "ep": 2, "order": "ep-pp-dp"}, "different pipeline groups"),
    ],
)
def test_a_layout_that_does_not_fit_shows_why(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        ParallelLayout(12, **arguments)


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="no axis 'pp'"):
        Grid(tp=2).ranks("pp")
    with pytest.raises(ValueError, match="unknown group 'cp_dp'"):
        ParallelLayout(2).ranks("cp_dp")


@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [(1, [1, 1]), (7, [7, 1]), (12, [4, 3]), (72, [9, 8]), (16, [4, 2, 2]), (360, [9, 8, 5])],
)
def test_a_balanced_grid_is_the_most_nearly_square(ranks, sizes):
    axes = "zyx"[: len(sizes)]
    assert Grid.balanced(ranks, *axes).sizes == dict(zip(axes, sizes, strict=True))


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("by", [0, 1, -1, 2, 5])
def test_a_shift_finds_the_neighbours_on_each_line(by, periodic):
    grid = Grid(z=2, y=3, x=4)
    for axis in grid.sizes:
        for line in grid.ranks(axis):
            edge = line * 5 if periodic else [None] * 5 * len(line)
            padded = [*edge, *line, *edge]
            for at, rank in enumerate(line, len(edge)):
                assert grid.shift(rank, axis, by, periodic) == (padded[at - by], padded[at + by])


def test_bad_axes_and_ranks_of_a_grid_are_refused():
    for call, text in [
        (lambda: Grid.balanced(4), "name of its own"),
        (lambda: Grid.balanced(4, "x", "x"), "name of its own"),
        (lambda: Grid.balanced(0, "x"), "world_size"),
        (lambda: Grid(x=2).shift(0, "y"), "no axis 'y'"),
        (lambda: Grid(x=2).shift(2, "x"), "rank"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
