"""A process's counters, their collector, and the log of joins, losses and regroups."""

import asyncio
import gc
import logging
import re
import subprocess
import sys
import urllib.request

import numpy as np
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ringcomm
from ringcomm.testing import Simulation, local_groups
from tests.ranks import config, each


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


async def test_the_totals_outlast_resets_subgroups_and_generations():
    registry = prometheus_client.CollectorRegistry()
    registry.register(ringcomm.metrics.Collector())

    def look():
        return samples(prometheus_client.generate_latest(registry).decode())

    async def exchange(group):
        await group.sendrecv(np.ones(10), 1 - group.rank, 1 - group.rank)

    async def body(group):
        await exchange(group)
        group.stats(reset=True)
        for _ in range(20):  # more than a rank remembers
            async with await group.new_group([0, 1]) as own:
                await exchange(own)
        group = await group.regroup()
        await exchange(group)
        ringcomm.stats()
        with pytest.raises(ringcomm.CollectiveTimeoutError):
            await group.start.recv(1 - group.rank, tag=1, timeout=0.01)
        with pytest.raises(ringcomm.CollectiveTimeoutError):
            await group.store.get("absent", timeout=0.01)
        await exchange(group)

    before = look()
    async with local_groups(2, config=config()) as groups:
        await each(groups, body)
        during = look()
    del groups
    gc.collect()
    assert look() == during
    grown = {key: value - before.get(key, 0) for key, value in during.items()}
    assert min(grown.values()) >= 0
    assert grown["ringcomm_calls_total", "sendrecv"] == 46
    assert grown["ringcomm_sent_bytes_total", "sendrecv"] == 46 * 80
    assert grown["ringcomm_received_bytes_total", "sendrecv"] == 46 * 80
    assert grown["ringcomm_errors_total", "CollectiveTimeoutError"] == 4
    assert grown["ringcomm_joins_total",] == grown["ringcomm_regroups_total",] == 2
    calls = ringcomm.stats()["operations"]["sendrecv"]["calls"]
    assert calls == during["ringcomm_calls_total", "sendrecv"]


def test_the_server_and_the_ranks_log_each_join_loss_and_regroup(caplog):
    async def body(group):
        if not group.generation:
            with pytest.raises(ringcomm.PeerLostError):
                await group.barrier()
            group = await group.regroup(2)
        await asyncio.sleep(group.rank)
        await group.close()

    simulation = Simulation(2)
    simulation.kill(0, at="barrier")
    simulation.join(rank=1, at="regroup")
    with caplog.at_level(logging.INFO, "ringcomm"):
        simulation.run(body)
    lines = [re.sub("was lost: .*", "was lost", line) for line in caplog.messages]
    for line in (
        "job 'default': pid 1 on host1 joined",
        "job 'default': began: generation 0 has 2 ranks",
        "joined as rank 1 of 2, in generation 0",
        "job 'default': rank 0 (pid 0 on host0) was lost",
        "rank 1 heard that rank 0 was lost",
        "job 'default': pid 2 on host2 joined, and waits for a regroup",
        "job 'default': regrouped, with 1 gone and 1 new: generation 1 has 2 ranks",
        "rank 1 regrouped as rank 0 of 2, in generation 1, with 1 gone and 1 new",
        "joined as rank 1 of 2, in generation 1",
        "job 'default': rank 0 (pid 1 on host1) left",
        "rank 1 heard that rank 0 left",
    ):
        assert lines.count(line) == 1, lines


def test_serve_shows_its_metrics_and_its_log():
    command = [sys.executable, "-m", "ringcomm", "serve", "--port=0", "--metrics-port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            address, url = (server.stdout.readline().split()[-1] for _ in range(2))
            with ringcomm.sync.connect(address, world_size=1, name='a "job"\n') as group:
                group.regroup().commit()
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(url) as response:
                    shown = samples(response.read().decode())
        finally:
            server.terminate()
        log = server.communicate()[1]
    assert url.startswith("http://127.0.0.1:")
    assert server.returncode == 0 or sys.platform == "win32"  # where `terminate` kills
    assert {name.removeprefix("ringcomm_server_"): n for (name, *_), n in shown.items()} == {
        **dict.fromkeys(["joins_total", "regroups_total", "commits_total"], 1),
        **dict.fromkeys(["departures_total", "losses_total", "waiting"], 0),
        **dict.fromkeys(["active", "ranks", "generation"], 1),
    }
    assert ("ringcomm_server_ranks", 'a "job"\n') in shown
    lines = [line for line in log.splitlines() if " job " in line]
    assert [line.split()[-1] for line in lines] == ["joined", "ranks", "ranks", "left"]
