"""Several hosts, and the ways in which real networks are awkward."""

import re
import shutil
import signal

import pytest

from bench.namespaces import network
from tests.launch.hosts import TOKEN, findings, named, needs_namespaces, on, probe, together
from tests.launch.processes import RINGCOMM, finish, started, write_script

pytestmark = needs_namespaces


@pytest.fixture
def hosts():
    with network(2) as hosts:
        yield hosts


def launch(node, master, *options, n=2):
    place = ["--nnodes", 2, "--node-rank", node, "--master-addr", master]
    return [*RINGCOMM, "run", "-n", n, *place, *options, "--no-python"]


def plain(rank, master, size=2, **settings):
    place = {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": master}
    return TOKEN | place | {f"RINGCOMM_{name.upper()}": text for name, text in settings.items()}


@pytest.mark.parametrize("ipv6", [False, True])
def test_shared_memory_inside_hosts_and_tcp_between(tmp_path, ipv6):
    with network(2, ipv6=ipv6) as hosts:
        a, b = (host.address for host in hosts)
        jobs = [([*h.prefix, *launch(i, a), *probe(tmp_path)], TOKEN) for i, h in enumerate(hosts)]
        ranks = findings(results := together(*jobs), 4)
    assert "in another network namespace" in "".join(done.stderr for done in results)
    # The one connection within a host is to the server. Between hosts, crossed calls may linger.
    assert [facts["peers"].count(a) for facts in ranks[:2]] == [1, 1]
    assert [set(facts["peers"]) for facts in ranks] == [{a, b}] * 2 + [{a}] * 2
    assert [facts["local"] for facts in ranks] == [[0, 2], [1, 2]] * 2


@pytest.mark.parametrize("launcher", ["run", "plain"])
@pytest.mark.parametrize("own", [{"first": "127.0.1.1"}, {}], ids=["loopback", "unresolvable"])
def test_a_host_that_does_not_know_its_own_address(hosts, tmp_path, own, launcher):
    prefixes = [
        named(hosts[0], tmp_path, "first", own),
        named(hosts[1], tmp_path, "second", {"first": hosts[0].address}),
    ]
    jobs = [
        ([*prefix, *launch(i, "first", n=1), *probe(tmp_path)], TOKEN)
        if launcher == "run"
        else ([*prefix, *probe(tmp_path)], plain(i, "first"))
        for i, prefix in enumerate(prefixes)
    ]
    findings(together(*jobs), 2)


@pytest.mark.parametrize("launcher", ["run", "plain"])
def test_rank_0_alone_knows_its_host_as_localhost(hosts, tmp_path, launcher):
    jobs = [
        ([*host.prefix, *launch(i, master, n=1), *probe(tmp_path)], TOKEN)
        if launcher == "run"
        else ([*host.prefix, *probe(tmp_path)], plain(i, master))
        for i, (host, master) in enumerate(zip(hosts, ["localhost", hosts[0].address], strict=True))
    ]
    findings(together(*jobs), 2)


def add_fast_network(hosts):
    on(hosts[0], *f"ip link add fast type veth peer name fast netns {hosts[1].namespace}".split())
    for index, host in enumerate(hosts):
        on(host, *f"ip address add 10.88.0.{index + 1}/24 dev fast".split())
        on(host, *["ip", "link", "set", "fast", "up"])


@pytest.mark.parametrize(
    ("settings", "subnet"),
    [
        ({}, "10.77.0"),
        ({"tcp_interface": "fast"}, "10.88.0"),
        ({"tcp_interface": "10.88.0.{}"}, "10.88.0"),
        ({"tcp_interface": "0.0.0.0"}, "10.77.0"),
        ({"tcp_interface": "0.0.0.0", "tcp_advertise": "10.88.0.{}"}, "10.88.0"),
    ],
)
def test_two_interfaces(hosts, tmp_path, settings, subnet):
    add_fast_network(hosts)
    jobs = []
    for rank, host in enumerate(hosts):
        own = {name: text.format(rank + 1) for name, text in settings.items()}
        jobs.append(([*host.prefix, *probe(tmp_path)], plain(rank, hosts[0].address, **own)))
    _, second = findings(together(*jobs), 2)
    assert set(second["peers"]) == {hosts[0].address, f"{subnet}.1"}


def test_an_interface_by_name_on_ipv6(tmp_path):
    with network(2, ipv6=True) as hosts:
        jobs = [
            ([*host.prefix, *probe(tmp_path)], plain(i, hosts[0].address, tcp_interface="eth0"))
            for i, host in enumerate(hosts)
        ]
        assert findings(together(*jobs), 2)[1]["listening"][0][0] == hosts[1].address


def allow_only(host, ports):
    rules = f"""table inet guard {{ chain input {{ type filter hook input priority 0;
        iif lo accept; tcp dport {ports} accept; tcp flags == syn reject with tcp reset; }}; }}"""
    on(host, "nft", "-f", "-", text=rules + "\n")


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_firewall_that_allows_one_port_range(hosts, tmp_path):
    for host in hosts:
        allow_only(host, "30000-30009")  # below the ports that the system hands out
    master = hosts[0].address
    variables = TOKEN | {"RINGCOMM_TCP_PORT_RANGE": "30000-30009"}
    jobs = [
        ([*h.prefix, *launch(i, master), *probe(tmp_path)], variables) for i, h in enumerate(hosts)
    ]
    for facts in findings(together(*jobs), 4):
        assert [30000 <= port <= 30009 for _, port in facts["listening"]] == [True]

    jobs = [
        ([*host.prefix, *probe(tmp_path)], plain(i, master) | {"MASTER_PORT": "30000"})
        for i, host in enumerate(hosts)
    ]
    for done in together(*jobs):
        assert "cannot be reached from rank" in done.stderr


def test_a_peer_that_cannot_be_dialled(hosts, tmp_path):
    jobs = []
    for rank, host in enumerate(hosts):
        wrong = {"tcp_advertise": f"10.99.0.{rank}", "tcp_port_range": "30005-30005"}
        jobs.append(([*host.prefix, *probe(tmp_path)], plain(rank, hosts[0].address, **wrong)))
    pattern = r"rank (\d) cannot be reached from rank (?!\1)\d, which dialled 10.99.0.\1:30005"
    for done in together(*jobs):
        assert re.search(pattern, done.stderr), done.stderr


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tcp_interface": "ib9"}, "this host's interfaces are lo, "),
        ({"tcp_interface": "10.77.0.2"}, "cannot listen on 10.77.0.2"),
        ({"tcp_port_range": "29503-29503"}, "ports 29503-29503 are in use"),
        ({"tcp_port_range": "9-3"}, "tcp_port_range='9-3' is not valid"),
        ({"tcp_advertise": "a:80"}, "tcp_advertise must be a name or an address"),
        ({"token": ""}, "needs a token"),
    ],
)
def test_settings_that_cannot_work(hosts, tmp_path, settings, complaint):
    [done] = together(
        ([*hosts[0].prefix, *probe(tmp_path)], plain(0, hosts[0].address, **settings))
    )
    assert complaint in done.stderr.splitlines()[-1]


def test_serving_beyond_loopback_takes_a_token_or_an_opt_out(hosts):
    serve = [*hosts[0].prefix, *RINGCOMM, "serve", "--host", hosts[0].address]
    for done in together(
        (serve, {}), ([*hosts[0].prefix, *launch(0, hosts[0].address), "true"], {})
    ):
        assert "needs a token" in done.stderr
    with started(*serve, "--insecure") as server:
        assert server.stdout.readline() == b"listening on 10.77.0.1:29503\n"


def test_two_jobs_share_the_hosts(hosts, tmp_path):
    jobs = [
        (
            [
                *h.prefix,
                *launch(i, hosts[0].address, "--master-port", port, n=1),
                *probe(tmp_path),
                port,
            ],
            TOKEN,
        )
        for port in (29500, 29501)
        for i, h in enumerate(hosts)
    ]
    results = together(*jobs)
    findings(results[:2], 2, 29500)
    findings(results[2:], 2, 29501)


@pytest.mark.parametrize("when", ["before", "during"])
def test_every_node_ends_with_the_first_cause(hosts, tmp_path, when):
    source = f"""
        import os, sys, ringcomm.sync
        if "{when}" == "during":
            group = ringcomm.sync.connect()
        if os.environ["RANK"] == "3":
            print("disk full", file=sys.stderr)
            sys.exit(9)
        (group if "{when}" == "during" else ringcomm.sync.connect()).barrier()
    """
    command = [probe(tmp_path)[0], write_script(tmp_path, source)]
    jobs = [
        ([*h.prefix, *launch(i, hosts[0].address), *command], TOKEN) for i, h in enumerate(hosts)
    ]
    for done in together(*jobs):
        assert done.returncode == 9
        assert done.stderr.endswith("ringcomm: rank 3 exited with code 9\n    disk full\n")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_launcher_that_is_ended_ends_the_others(hosts, victim, number):
    idle = ["sh", "-c", "echo up; exec sleep 100"]
    commands = [[*h.prefix, *launch(i, hosts[0].address, n=1), *idle] for i, h in enumerate(hosts)]
    with started(*commands[0], env=TOKEN) as first, started(*commands[1], env=TOKEN) as second:
        nodes = [first, second]
        for node in nodes:
            assert b"up" in node.stdout.readline()
        nodes.pop(victim).send_signal(number)
        done = finish(nodes[0], 30)
    assert done.returncode != 0
    assert f"node {victim}" in done.stderr


def test_launchers_that_disagree(hosts):
    master, idle = hosts[0].address, ["sh", "-c", "echo up; exec sleep 100"]
    with started(*hosts[0].prefix, *launch(0, master, n=1), *idle, env=TOKEN) as first:
        assert b"up" in first.stdout.readline()
        wider, twin, stranger = together(
            ([*hosts[1].prefix, *launch(1, master, n=2), *idle], TOKEN),
            ([*hosts[0].prefix, *launch(0, master, n=1), *idle], TOKEN),
            ([*hosts[1].prefix, *launch(1, master, n=1), *idle], {"RINGCOMM_TOKEN": "other"}),
        )
    assert "-n 2, but node 0 with --nnodes 2 -n 1" in wider.stderr
    assert "--master-port 29500 is already running" in twin.stderr
    assert "token differs" in stranger.stderr
