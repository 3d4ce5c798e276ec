import os

import pytest

from ringcomm.algorithms.selection import Place, Topology
from ringcomm.support import system
from tests.launch.processes import lines, run, write_script


def place(cpus, quota=99, host="a"):
    return Place(host, min(len(cpus), quota), True, None, sum(1 << cpu for cpu in cpus))


@pytest.mark.parametrize(
    ("places", "oversubscribed"),
    [
        ([place(range(4))] * 4, False),
        ([place(range(4))] * 5, True),
        ([place([cpu]) for cpu in range(8)], False),
        ([place([cpu, cpu + 8]) for cpu in range(8)], False),  # a core's two threads each
        ([place(range(4))] * 4 + [place(range(4, 8))] * 4, False),  # bound by socket
        ([place(range(4))] * 5 + [place(range(4, 8))], True),
        ([place([0])] * 2, True),
        ([place([0]), place([1]), place([0, 1])], True),
        ([place(range(64), quota=2)] * 3, True),
        ([place([0], host="a"), place([0], host="b")], False),
    ],
)
def test_a_host_is_oversubscribed_only_if_ranks_must_share_a_cpu(places, oversubscribed):
    assert Topology.of(places).oversubscribed == oversubscribed


@pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or system.cpu_count() < 2, reason="binds ranks to 2 CPUs"
)
def test_ranks_learn_of_each_others_binding(tmp_path):
    source = """
        import os, ringcomm.sync
        cpus = sorted(os.sched_getaffinity(0))
        for name, cpu in ("own", cpus[int(os.environ["RANK"])]), ("same", cpus[0]):
            os.sched_setaffinity(0, [cpu])
            with ringcomm.sync.connect(name=name) as group:
                print(name, group._comm.topology.oversubscribed)
    """
    done = run("-n", 2, "--no-prefix", write_script(tmp_path, source))
    assert lines(done) == ["own False"] * 2 + ["same True"] * 2
