"""`ringcomm run --trace`, with real launchers and ranks."""

import json
import os
import secrets
import subprocess
import sys
from collections import defaultdict

import pytest

from ringcomm.support import system

STEPS = """
import asyncio, os, signal, sys, time, numpy as np, ringcomm

async def main(late, fate):
    async with ringcomm.connect() as group:
        await asyncio.gather(*(group.all_gather(np.ones(9)) for _ in range(3)))
        for step in range(3):
            if group.rank == late:
                while await group.store.add(f"step {step}", 0) < group.world_size - 1:
                    await asyncio.sleep(0.01)
                time.sleep(0.4)
                if step == 2 and fate == "dies":
                    os._exit(9)
            call = asyncio.create_task(group.all_reduce(np.ones(4)))
            await asyncio.sleep(0)
            await asyncio.gather(call, group.store.add(f"step {step}"))

if sys.argv[2] == "dies":  # however slow the survivor is, it gets to record its failure
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
"""
# A host that was started an hour earlier, and whose clock gains 5%.
SKEW = """
import time
true = time.perf_counter_ns
time.perf_counter_ns = lambda: int(true() * 1.05) + 3600 * 10**9
"""
FIELDS = {"X": "name cat dur", "i": "name s", "M": "name args"}
METADATA = {"process_name": "name", "thread_name": "name", "process_sort_index": "sort_index"}


def launch(folder, *options, **variables):
    (folder / "steps.py").write_text(STEPS)
    command = [sys.executable, "-m", "ringcomm", "run", *options]
    environment = os.environ | {"TMPDIR": str(folder), **variables}
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate()[1]
    return process.returncode, errors


def read(path):
    """Each rank's events, checked against the Trace Event Format. A row's slices must nest."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    ranks, rows = defaultdict(list), defaultdict(list)
    for event in events:
        assert set(FIELDS[event["ph"]].split()) <= event.keys()
        assert all(
            type(event[field]) is int and event[field] >= 0 for field in ("pid", "tid", "ts")
        )
        if event["ph"] == "M":
            assert list(event["args"]) == [METADATA[event["name"]]]
        ranks[int(names[event["pid"]].split()[1])].append(event)
        if event["ph"] == "X":
            ends, start = rows[event["pid"], event["tid"]], event["ts"]
            ends[:] = [end for end in ends if end > start]
            assert event["dur"] >= 0
            assert all(start + event["dur"] <= end for end in ends)
            ends.append(start + event["dur"])
    return ranks


def named(events, name, longer_than=-1):
    return [e for e in events if e["name"] == name and e.get("dur", 0) > longer_than]


def test_a_straggler_is_named_on_every_rank(tmp_path):
    assert finish(launch(tmp_path, "-n3", "--trace", "t.json", "steps.py", "1", "-"))[0] == 0
    ranks = read(tmp_path / "t.json")
    for rank, events in ranks.items():
        assert len(named(events, "all_gather")) == 3
        assert len(named(events, "late for all_reduce", 200_000)) == (3 if rank == 1 else 0)
        assert len(named(events, "waiting for rank 1", 200_000)) == (0 if rank == 1 else 3)
    assert sorted(ranks) == [0, 1, 2]
    assert named(ranks[0], "all_reduce")[0]["args"]["at"].endswith("steps.py:14")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["steps.py", "t.json"]


def test_a_rank_that_dies_keeps_its_calls_and_is_seen_to_be_absent(tmp_path):
    assert finish(launch(tmp_path, "-n2", "--trace", "t.json", "steps.py", "0", "dies"))[0] == 9
    ranks = read(tmp_path / "t.json")
    assert len(named(ranks[0], "all_reduce")) == 2
    assert named(ranks[0], "rank 0 exited with code 9")
    (failed,) = named(ranks[1], "all_reduce (failed)")
    assert failed["args"]["error"].startswith("PeerLostError: rank 0")
    assert named(ranks[1], "waiting for rank 0, absent", 200_000)


def two_nodes(folder, first_options, **second_variables):
    with system.reserved_port() as port:
        common = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        script, token = ["steps.py", "1", "-"], {"RINGCOMM_TOKEN": secrets.token_hex(8)}
        nodes = [
            launch(folder, *common, "--node-rank=0", *first_options, *script, **token),
            launch(
                folder,
                *common,
                "--node-rank=1",
                "--trace=1.json",
                *script,
                **token,
                **second_variables,
            ),
        ]
        return [finish(node) for node in nodes]


def test_hosts_whose_clocks_differ_and_drift_share_one_trace(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SKEW)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    ends = two_nodes(tmp_path, ["--trace=0.json"], PYTHONPATH=path)
    assert [code for code, _ in ends] == [0, 0]
    assert not (tmp_path / "1.json").exists()
    ranks = read(tmp_path / "0.json")
    slack = json.loads((tmp_path / "0.json").read_text())["otherData"]["clock_error_us"]
    calls = list(zip(*(named(ranks[rank], "all_reduce") for rank in (0, 1)), strict=True))
    assert len(calls) == 3
    for pair in calls:  # no rank can end an all-reduce before the other has begun it
        assert max(e["ts"] for e in pair) < min(e["ts"] + e["dur"] for e in pair) + slack + 1
    assert len(named(ranks[0], "waiting for rank 1", 200_000)) == 3


def test_a_node_that_cannot_hand_its_part_over_writes_it(tmp_path):
    _, (code, errors) = two_nodes(tmp_path, [])
    assert code == 0
    assert "node 0 was started without --trace" in errors
    assert list(read(tmp_path / "1.json")) == [1]


@pytest.mark.parametrize("path", ["nowhere/t.json", "."])
def test_a_path_that_cannot_be_written_is_refused_before_the_job(tmp_path, path):
    code, errors = finish(launch(tmp_path, "--trace", path, "--no-python", "no-such-program"))
    assert code
    assert "cannot write" in errors or "is a directory" in errors
    assert "no-such-program" not in errors
    assert "Traceback" not in errors
