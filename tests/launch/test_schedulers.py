"""The examples that form groups by invitation. `pytest -m schedulers` runs Ray's and Dask's."""

import pickle
import re
import sys
from pathlib import Path

import pytest

import ringcomm
from bench.namespaces import network
from tests.launch.hosts import needs_namespaces, together
from tests.launch.processes import lines

EXAMPLES = Path(__file__).parents[2] / "examples"


async def test_an_invitation_carries_a_token_that_it_does_not_show():
    with ringcomm.invite(1) as invitation:
        assert invitation.config.token not in repr(invitation)
        with pytest.raises(ringcomm.AuthenticationError):
            await ringcomm.connect(invitation.address, world_size=1)
        async with pickle.loads(pickle.dumps(invitation)).connect() as group:
            assert group.world_size == 1


def test_weight_sync():
    [done] = together(([sys.executable, EXAMPLES / "weight_sync.py"], {}))
    pattern = r"(\w+) left at version (\d+), having served (\d+)"
    workers = [re.fullmatch(pattern, line).groups() for line in lines(done)]
    assert [name for name, _, _ in workers] == ["first", "second", "third"]
    for (_, version, served), updates in zip(workers, [20, 10, 15], strict=True):
        assert int(version) >= updates
        assert int(served) > 0
    assert done.stderr == ""


@needs_namespaces
@pytest.mark.schedulers
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("ray_actors.py", {"three actors: [111, 111, 111]", "two actors: [110, 110]"}),
        ("dask_workers.py", {"totals: [111, 111, 111]"}),
    ],
)
def test_on_a_real_local_cluster(example, expected):
    with network(1) as [host]:
        command = [*host.prefix, sys.executable, EXAMPLES / example]
        [done] = together((command, {"RAY_USAGE_STATS_ENABLED": "0"}))
    assert expected <= set(lines(done))
