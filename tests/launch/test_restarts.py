import pytest

from tests.launch.processes import lines, run, write_script

SURVIVE = """
    import os, signal, sys, time, ringcomm, ringcomm.sync
    fault, size = getattr(signal, sys.argv[1]), int(sys.argv[2])
    group = ringcomm.sync.connect()
    if group.generation == 0:
        if group.rank == 0:
            os.kill(os.getpid(), fault)
        try:
            group.barrier()
        except ringcomm.PeerLostError:
            group = group.regroup(min_size=size)
    late = group.all_gather_object(os.environ["RINGCOMM_LATE"])
    sys.stdout.write(f"{group.previous_ranks} {late}\\n")
    group.close()
    time.sleep(0.6 if os.environ["RINGCOMM_LATE"] == "1" else 0)
"""


def survive(tmp_path, options, *arguments):
    script = write_script(tmp_path, SURVIVE)
    heartbeat = ["--env", "RINGCOMM_HEARTBEAT_TIMEOUT=4"] if "SIGSTOP" in arguments else []
    return run("-n", 3, "--no-prefix", *heartbeat, *options.split(), script, *arguments)


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_a_dead_rank_is_replaced_and_the_living_go_on(tmp_path, fault):
    done = survive(tmp_path, "--max-restarts 1", fault, 3)
    assert lines(done) == ["[1, 2, None] ['0', '0', '1']"] * 3
    assert "rank 0 was killed by SIGKILL; starting a replacement" in done.stderr


def test_the_job_goes_on_with_fewer(tmp_path):
    assert lines(survive(tmp_path, "--min-ranks 2", "SIGKILL", 2)) == ["[1, 2] ['0', '0']"] * 2


def test_too_few_are_left(tmp_path):
    source = """
        import sys, time, ringcomm.sync
        group = ringcomm.sync.connect()
        time.sleep(100) if group.rank == 0 else sys.exit(5)
    """
    done = run("-n", 3, "--min-ranks", 2, write_script(tmp_path, source))
    assert done.returncode == 5


@pytest.mark.parametrize(("minimum", "code"), [(1, 0), (2, 4)])
def test_a_replacement_that_comes_too_late_is_killed(tmp_path, minimum, code):
    source = """
        import os, pathlib, sys, time, ringcomm.sync
        mark = pathlib.Path(sys.argv[0] + ".late")
        if os.environ["RINGCOMM_LATE"] == "1":
            mark.touch()
            time.sleep(100)
        with ringcomm.sync.connect() as group:
            if group.rank:
                os._exit(4)
            while not mark.exists():
                time.sleep(0.01)
    """
    script = write_script(tmp_path, source)
    done = run("-n", 2, "--min-ranks", minimum, "--max-restarts", 3, script)
    assert done.returncode == code
    assert "the group ended before rank 1's replacement was let in" in done.stderr


@pytest.mark.parametrize(("restarts", "code"), [(1, 0), (0, 6)])
def test_a_failure_before_the_ranks_first_form_a_group(tmp_path, restarts, code):
    source = """
        import os, pathlib, sys, ringcomm.sync
        mark = pathlib.Path(sys.argv[0] + ".failed")
        if os.environ["RANK"] == "1" and not mark.exists():
            mark.touch()
            sys.exit(6)
        ringcomm.sync.connect().close()
    """
    script = write_script(tmp_path, source)
    assert run("-n", 2, "--min-ranks", 1, "--max-restarts", restarts, script).returncode == code


@pytest.mark.parametrize(
    ("options", "size"), [(["--max-restarts", 1], 3), (["--min-ranks", 2], 2)], ids=str
)
def test_a_failure_that_the_job_outlived_is_not_its_cause(tmp_path, options, size):
    source = f"""
        import os, sys, ringcomm, ringcomm.sync
        with ringcomm.sync.connect() as group:
            if group.generation == 0:
                if group.rank == 0:
                    os._exit(4)
                try:
                    group.barrier()
                except ringcomm.PeerLostError:
                    group = group.regroup(min_size={size})
            group.commit()
            if os.environ["RANK"] == "2":
                raise KeyError("the second")
            group.barrier()
    """
    done = run("-n", 3, *options, write_script(tmp_path, source))
    summary = done.stderr[done.stderr.rindex("ringcomm: ") :]
    assert done.returncode == 1
    assert summary.startswith("ringcomm: rank 2 exited with code 1")
    assert "the second" in summary
