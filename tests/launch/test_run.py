import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.launch.processes import (
    RINGCOMM,
    alive,
    finish,
    lines,
    run,
    started,
    wait_until,
    write_script,
)

SUM = """
    import sys, numpy as np, ringcomm.sync
    with ringcomm.sync.connect() as group:
        sys.stdout.write(f"{group.all_reduce(np.array(group.rank * int(sys.argv[1])))}\\n")
"""
SHOW = (
    "import json, os, sys; sys.stdout.write(json.dumps([dict(os.environ), sys.argv[1:]]) + '\\n')"
)
NO_LIMITS = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"])


def shown(done):
    return [json.loads(line[4:]) for line in lines(done)]


@pytest.mark.parametrize("n", [1, 4, 64])
def test_ranks_form_a_group(tmp_path, n):
    done = run("-n", n, write_script(tmp_path, SUM), 1)
    width = len(str(n - 1))
    assert lines(done) == [f"[{rank:>{width}}] {sum(range(n))}" for rank in range(n)]
    assert done.stderr == ""


@pytest.mark.parametrize("pause", [(0, 1), (1, 0)], ids=["exits first", "exits last"])
@pytest.mark.parametrize("earlier_jobs", [0, 1])
@pytest.mark.parametrize(
    "join", ["ringcomm.sync.connect().close()", "from ringcomm import mpi; mpi.Init()"]
)
def test_a_rank_that_exits_without_joining_is_named(tmp_path, join, earlier_jobs, pause):
    source = f"""
        import os, sys, time, ringcomm.sync
        for _ in range({earlier_jobs}):
            ringcomm.sync.connect().close()
        time.sleep({pause}[os.environ["RANK"] != "1"])
        if os.environ["RANK"] != "1":
            {join}
    """
    done = run("-n", 3, write_script(tmp_path, source))
    assert done.returncode == 1
    assert "RendezvousError: cannot join job 'default': rank 1 exited without" in done.stderr


def test_the_other_ranks_may_form_a_job_without_one_that_has_exited(tmp_path):
    source = """
        import os, time, ringcomm.sync
        if (rank := int(os.environ["RANK"])) < 2:
            time.sleep(1 + rank)
            address = os.environ["RINGCOMM_ADDRESS"]
            with ringcomm.sync.connect(address, rank=rank, world_size=2) as group:
                print(group.all_reduce(1))
    """
    assert lines(run("-n", 3, write_script(tmp_path, source))) == ["[0] 2", "[1] 2"]


def test_mpiruns_spelling_of_the_count():
    assert lines(run("-np", 2, "--no-python", "printenv", "RANK")) == ["[0] 0", "[1] 1"]


def test_two_jobs_at_once(tmp_path):
    command = [*RINGCOMM, "run", "-n", 3, "--no-prefix", write_script(tmp_path, SUM)]
    with started(*command, 1) as one, started(*command, 10) as other:
        assert (lines(finish(one)), lines(finish(other))) == (["3"] * 3, ["30"] * 3)


def test_environment_and_arguments(tmp_path):
    write_script(tmp_path, SHOW, "shown.py")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    words = ["-n", "--help", "$(id); *", ""]
    done = run(
        *["--nproc_per_node=2", "--env", "A=b=c d", "-m", "shown", *words],
        env={"PYTHONPATH": path, "RINGCOMM_LATE": "1", **NO_LIMITS},
    )
    ranks = shown(done)
    for rank, (env, arguments) in enumerate(ranks):
        assert arguments == words
        assert env["RANK"] == env["LOCAL_RANK"] == str(rank)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "2"
        assert (env["A"], env["PYTHONPATH"], env["RINGCOMM_LATE"]) == ("b=c d", path, "0")
        assert env["MASTER_ADDR"] == "127.0.0.1"
        assert env["RINGCOMM_ADDRESS"] != f"127.0.0.1:{env['MASTER_PORT']}"
        assert 1 <= int(env["OPENBLAS_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)
    [(other, _)] = shown(run(tmp_path / "shown.py", env=NO_LIMITS | {"OMP_NUM_THREADS": "7"}))
    assert (other["OMP_NUM_THREADS"], other.get("OPENBLAS_NUM_THREADS")) == ("7", None)
    assert ranks[0][0]["RINGCOMM_TOKEN"] == ranks[1][0]["RINGCOMM_TOKEN"] != other["RINGCOMM_TOKEN"]


def test_master_port_is_free_for_gloo(tmp_path):
    pytest.importorskip("torch")
    source = """
        import sys, torch, torch.distributed as dist, ringcomm.sync
        dist.init_process_group("gloo")
        x = torch.ones(())
        dist.all_reduce(x)
        with ringcomm.sync.connect() as group:
            sys.stdout.write(f"{group.all_reduce(x).item()}\\n")
        dist.destroy_process_group()
    """
    done = run("-n", 2, write_script(tmp_path, source), env={"GLOO_SOCKET_IFNAME": loopback()})
    ours = [line for line in lines(done) if "[Gloo]" not in line]  # some builds greet each peer
    assert ours == ["[0] 4.0", "[1] 4.0"]


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def test_output_comes_at_once_and_unchanged(tmp_path):
    source = """
        import os
        print("line")
        print("name? ", end="")
        os.write(1, input().encode() + b"\\xff\\x00\\r" + b"x" * 3_000_000)
    """
    command = [*RINGCOMM, "run", write_script(tmp_path, source)]
    with started(*command, stdin=subprocess.PIPE, env={"PYTHONUNBUFFERED": None}) as process:
        assert process.stdout.read(19) == b"[0] line\n[0] name? "
        out, _ = process.communicate(b"me\n")
    assert out == b"me\xff\x00\r" + b"x" * 3_000_000 + b"\n"


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ("raise KeyError('the cause')", 1, "KeyError: 'the cause'"),
        ("sys.exit(7)", 7, "rank 2 exited with code 7"),
        ("os.kill(os.getpid(), 9)", 137, "rank 2 was killed by SIGKILL"),
    ],
)
def test_the_first_cause_is_shown_though_others_exit_first(tmp_path, fault, code, message):
    source = f"""
        import atexit, os, sys, time, ringcomm.sync
        with ringcomm.sync.connect() as group:
            group.barrier()
            if group.rank == 2:
                atexit.register(time.sleep, 1.5)
                {fault}
            try:
                group.barrier()
            except ringcomm.CommunicationError as error:
                raise RuntimeError("wrapped") if group.rank else error
    """
    done = run("-n", 3, write_script(tmp_path, source))
    summary = done.stderr[done.stderr.rindex("ringcomm: ") :]
    assert done.returncode == code
    assert summary.startswith("ringcomm: rank 2 ")
    assert message in summary
    assert "AbortedError" not in summary
    assert "PeerLostError" not in summary


def test_a_rank_whose_send_fails_while_it_closes_is_not_the_cause(tmp_path):
    source = """
        import sys, time, numpy as np, ringcomm.sync
        try:
            with ringcomm.sync.connect() as group:
                group.barrier()
                if group.rank == 1:
                    time.sleep(0.7)
                    raise ValueError
                request = group.start.send(np.ones(20_000_000), 1)
            request.wait()
        except ValueError:
            time.sleep(0.7)
            sys.exit(7)
    """
    done = run("-n", 2, write_script(tmp_path, source))
    assert done.returncode == 7
    assert "ringcomm: rank 1 exited with code 7" in done.stderr


@pytest.mark.parametrize("ending", ["group.close(); sys.exit(1)", "raise"])
def test_a_secondary_failure_is_known_whatever_its_rank_prints(tmp_path, ending):
    source = f"""
        import asyncio, os, sys, time, ringcomm.sync
        from ringcomm.rendezvous.client import Client

        async def leave_late(*args, leave=Client.leave, **fields):
            await asyncio.sleep(0.3)  # so the server first hears of what this has caused
            await leave(*args, **fields)

        if os.environ["RANK"] == "1":
            Client.leave = leave_late
        sys.stderr = open(os.devnull, "w")
        try:
            with ringcomm.sync.connect() as group:
                group.barrier()
                if group.rank == 1:
                    raise SystemExit(0) if {ending == "raise"} else KeyError
                try:
                    group.recv(1)
                except ringcomm.CommunicationError:
                    {ending}
        finally:
            if os.environ["RANK"] == "1":
                os.write(2, b"not a PeerLostError")
                time.sleep(0.5)
                os._exit(7)
    """
    assert run("-n", 2, write_script(tmp_path, source)).returncode == 7


FAMILY = """
    import os, signal, subprocess, sys, time
    sleeper = [sys.executable, "-c", "import time; time.sleep(100)"]
    children = [subprocess.Popen(sleeper, start_new_session=own) for own in (False, True)]
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("ready")
    if os.environ["RANK"] == "0" and (order := sys.stdin.readline()):
        sys.exit(int(order))
    time.sleep(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt a child's daemons")
@pytest.mark.parametrize("end", ["SIGINT", "SIGTERM", "SIGKILL", "twice", "failure", "success"])
def test_nothing_outlives_the_job(tmp_path, end):
    n, manner = 1 if end == "success" else 2, "stubborn" if end in ("twice", "failure") else ""
    command = [*RINGCOMM, "run", "-n", n, write_script(tmp_path, FAMILY), manner]
    with started(*command, stdin=subprocess.PIPE, start_new_session=True) as process:
        for _ in range(n):
            assert b"ready" in process.stdout.readline()
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert len(family) == 1 + 3 * n
        if end in ("failure", "success"):
            code = 3 if end == "failure" else 0
            process.stdin.write(b"%d\n" % code)
            process.stdin.flush()
        else:
            number = getattr(signal, end, signal.SIGTERM)
            code = -number if end == "SIGKILL" else 128 + number
            os.killpg(process.pid, number)
        if end == "twice":
            assert b"stopping" in process.stderr.readline()
            process.terminate()
        assert process.wait(30) == code
        wait_until(lambda: not any(map(alive, family)), 10 if end == "SIGKILL" else 0)


def test_a_launcher_killed_while_starting_ranks_leaves_none(tmp_path):
    source = "import os, sys, time; open(f'{sys.argv[1]}/{os.getpid()}', 'w'); time.sleep(100)"
    (pids := tmp_path / "pids").mkdir()
    with started(*RINGCOMM, "run", "-n", 48, write_script(tmp_path, source), pids) as process:
        wait_until(lambda: any(pids.iterdir()))
        [subreaper] = psutil.Process(process.pid).children()
        process.kill()
        wait_until(lambda: not alive(subreaper.pid))
    assert not [path for path in pids.iterdir() if alive(int(path.name))]


def test_a_killed_subreaper_leaves_no_rank(tmp_path):
    script = write_script(tmp_path, "import os, time; print(os.getpid()); time.sleep(100)")
    with started(*RINGCOMM, "run", "--no-prefix", script) as process:
        pid = int(process.stdout.readline())
        psutil.Process(pid).parent().kill()
        assert "ended before they did" in finish(process).stderr
        wait_until(lambda: not alive(pid), 10)


def test_a_reader_that_leaves_ends_the_job(tmp_path):
    script = write_script(tmp_path, "import os\nwhile True: print(os.getpid())")
    with started(*RINGCOMM, "run", "--no-prefix", script) as process:
        pid = int(process.stdout.readline())
        process.stdout.close()
        assert process.wait(30) != 0
        assert not alive(pid)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-n", "0", __file__], "from 1 to 1024"),
        (["-n", "100000", __file__], "from 1 to 1024"),
        (["missing.py"], "no script 'missing.py'"),
        (["sh", __file__], "add --no-python"),
        (["--no-python", "./missing"], "cannot start"),
        (["--env", "A", __file__], "KEY=VALUE"),
        (["--env", "RINGCOMM_TOKEN=x", __file__], "export RINGCOMM_TOKEN"),
        (["--env", "RANK=3", __file__], "RANK"),
        (["-n", "2", "--min-ranks", "3", __file__], "--min-ranks"),
        (["--shutdown-timeout", "nan", __file__], "number of seconds"),
        (["--nnodes", "2", __file__], "--node-rank and --master-addr"),
        (["--node-rank", "1", __file__], "less than --nnodes"),
    ],
)
def test_bad_arguments(arguments, complaint):
    done = run(*arguments)
    assert done.returncode != 0
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
