"""Jobs on hosts made of network namespaces. Launchers that listen widely run only there."""

import contextlib
import json
import subprocess
import sys

import pytest

from bench import namespaces
from tests.launch.processes import finish, started, write_script

needs_namespaces = pytest.mark.skipif(
    not namespaces.available(), reason="network namespaces need Linux, root and iproute2"
)
TOKEN = {"RINGCOMM_TOKEN": "secret", "RINGCOMM_TIMEOUT": "60"}

# Each rank exchanges data with every other, and says which TCP connections that took.
PROBE = """
    import json, os, sys, numpy as np, psutil, ringcomm, ringcomm.sync
    scale = int(sys.argv[1]) if sys.argv[1:] else 1
    inherited = {s.fd for s in psutil.Process().net_connections("tcp")}  # Hydra leaks its own
    with ringcomm.sync.connect() as group:
        ranks = range(group.world_size)
        got = group.all_to_all([np.arange(50_000) * group.rank + r for r in ranks])
        assert all((got[r] == np.arange(50_000) * r + group.rank).all() for r in ranks)
        total = int(group.all_reduce(np.array(scale * (group.rank + 1))))
        sockets = [s for s in psutil.Process().net_connections("tcp") if s.fd not in inherited]
        listening = [list(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
        peers = [s.raddr.ip.removeprefix("::ffff:") for s in sockets if s.raddr]
        group.barrier()
    world = ringcomm.WorldInfo.from_env()
    facts = dict(rank=group.rank, total=total, listening=listening, peers=peers)
    facts["local"] = [world.local_rank, world.local_world_size]
    os.write(1, json.dumps(facts).encode() + b"\\n")
"""


def probe(folder):
    return [sys.executable, write_script(folder, PROBE, "probe.py")]


def together(*jobs):
    """Run each `(command, variables)` at the same time, to its end."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(*command, env=env)) for command, env in jobs]
        return [finish(process) for process in processes]


def findings(results, size, scale=1):
    """What the ranks of one job saw, by rank, once it is checked that their sums are right."""
    assert not any(done.returncode for done in results), "\n".join(d.stderr for d in results)
    output = "".join(done.stdout for done in results).splitlines()
    ranks = [json.loads(line[line.index("{") :]) for line in output if "{" in line]
    ranks.sort(key=lambda facts: facts["rank"])
    assert [(f["rank"], f["total"]) for f in ranks] == [
        (rank, scale * sum(range(size + 1))) for rank in range(size)
    ]
    return ranks


def on(host, *command, text=None):
    subprocess.run([*host.prefix, *command], check=True, input=text, text=True)


def named(host, folder, name, known):
    """Like `host.prefix`, for a host called `name` that resolves only the names in `known`."""
    (own := folder / f"etc-{host.namespace}").mkdir(exist_ok=True)
    known = {"localhost": "127.0.0.1", **known}
    (own / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in known.items()))
    (own / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
    enter = 'for f in "$0"/*; do mount --bind "$f" "/etc/${f##*/}"; done; hostname "$1"; shift'
    return [*host.prefix, "unshare", "-mu", "sh", "-ec", f'{enter}; exec "$@"', own, name]
