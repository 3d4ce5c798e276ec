"""Nodes, schedulers and servers that go, and return with the same command."""

import contextlib
import http.client
import re
import signal
import threading

from bench.etcd import free_ports
from tests.launch.processes import RINGCOMM, finish, run, started, wait_until, write_script
from tests.test_docs import ROOT

RANK = """
    import os, sys, time, ringcomm
    stop = sys.argv[1]
    with ringcomm.sync.connect() as group:
        while True:
            try:
                group.commit()
                print("size", group.world_size, "generation", group.generation)
                while not (news := group.all_reduce(group.waiting + 9 * os.path.exists(stop))):
                    time.sleep(0.02)
                if news >= 9:
                    break
            except ringcomm.CommunicationError:
                pass
            group = group.regroup()
"""


def expect(process, words):
    said = ""
    while words not in said:
        line = process.stdout.readline().decode()
        assert line, said + finish(process).stderr
        said += line


def test_either_node_and_the_server_go_and_return(tmp_path):
    (port,), stop = free_ports(1), tmp_path / "stop"
    flags = "--rendezvous", f"127.0.0.1:{port}", "--nnodes", 2, "--min-ranks", 1, "--name", "job"
    script = write_script(tmp_path, RANK)
    with contextlib.ExitStack() as stack:

        def start(*words):
            env = {"RINGCOMM_HEARTBEAT_TIMEOUT": "1000"}  # so that no timeout finds a loss
            return stack.enter_context(started(*RINGCOMM, *words, env=env))

        def node(number):
            return start("run", *flags, "--node-rank", number, script, stop)

        serve = "serve", "--port", port, "--state", tmp_path / "state.db"
        server, nodes = start(*serve), [node(0), node(1)]
        expect(nodes[1], "size 2 generation 0")
        assert "another launcher has taken --node-rank 1" in finish(node(1)).stderr
        nodes[0].kill()
        expect(nodes[1], "size 1 generation 1")
        server.kill()
        server.wait()
        start(*serve)
        nodes[0] = node(0)
        expect(nodes[0], "size 2 generation 2")
        nodes[1].send_signal(signal.SIGTERM)
        assert finish(nodes[1]).returncode == 128 + signal.SIGTERM
        nodes[1] = node(1)
        expect(nodes[1], "size 2")
        stop.touch()
        assert [finish(each).returncode for each in nodes] == [0, 0]


def test_a_shared_server_needs_a_name():
    done = run("--rendezvous", "127.0.0.1:1", __file__)
    assert (done.returncode, "--rendezvous needs --name" in done.stderr) == (2, True)


def test_the_pool_answers_every_request_while_each_of_its_parts_is_replaced(tmp_path):
    port, http_port = free_ports(2)
    answers, ended = [], threading.Event()

    def ask():
        while not ended.is_set():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", http_port, 30)) as web:
                try:
                    web.request("GET", "/10000")
                    answers.append(web.getresponse().read().decode())
                except ConnectionError:
                    answers.append(None)
                    ended.wait(0.05)

    def served_more():
        start = len(answers)
        wait_until(lambda: sum(map(bool, answers[start:])) >= 3)

    with contextlib.ExitStack() as stack:

        def member(role):
            flags = "--address", f"127.0.0.1:{port}", "--port", http_port
            script = ROOT / "examples" / "pool.py"
            return stack.enter_context(started(RINGCOMM[0], script, role, *flags))

        def serve():
            flags = "--port", port, "--state", tmp_path / "pool.db"
            return stack.enter_context(started(*RINGCOMM, "serve", *flags))

        (client := threading.Thread(target=ask)).start()
        stack.callback(client.join)
        stack.callback(ended.set)
        server, scheduler, worker = serve(), member("scheduler"), member("worker")
        served_more()
        start = len(answers)
        expect(member("worker"), "has 2 workers")
        worker.kill()
        served_more()
        server.kill()
        server.wait()
        serve()
        served_more()
        steady = answers[start:]
        scheduler.kill()
        scheduler.wait()
        member("scheduler")
        served_more()
        ended.set()
        client.join()

    def numbers(texts):
        return [int(re.fullmatch(r"request (\d+): 1229 primes\n", text)[1]) for text in texts]

    first = numbers(steady)[0]
    assert numbers(steady) == list(range(first, first + len(steady)))
    everything = numbers(filter(None, answers))
    assert everything == sorted(set(everything))
