import json
import shutil

import pytest

from bench import compare, report, tasks
from bench.interleave import Budget, Contender, time_all
from bench.pool import REPOSITORY, start_pool
from bench.report import Target


def test_every_contender_is_timed_and_the_ranks_leave_cleanly():
    with start_pool("ringcomm", 2) as pool:
        contenders = {
            "whole": Contender(pool, {"algorithm": "ring"}),
            "fused": Contender(pool, {"pieces": 7, "how": "fused"}),
        }
        times = time_all(contenders, Budget(2, 0.002), "all_reduce", 4096)
        assert list(times) == ["whole", "fused"]
        assert min(times.values()) > 0
        assert len(pool.ask(tasks.watch_call, options={})) == 2
    assert [process.returncode for process in pool.processes] == [0, 0]


def test_a_wrong_result_stops_a_comparison(capfd):
    with start_pool("ringcomm", 2) as pool, pytest.raises(RuntimeError, match="failed"):
        time_all({"max": Contender(pool, {"op": "max"})}, Budget(1, 0.002), "all_reduce", 4096)
    assert "differ from numpy's answer" in capfd.readouterr().err


def test_a_baseline_runs_the_other_checkout(tmp_path, capfd):
    shutil.copytree(REPOSITORY / "ringcomm", tmp_path / "ringcomm")
    with (tmp_path / "ringcomm" / "__init__.py").open("a") as file:
        file.write("print('the other checkout', flush=True)\n")
    (row,) = compare.measure(["ringcomm"], tmp_path, 2, [("send_recv", 64)], Budget(1, 0.002))
    assert list(row["seconds"]) == ["ringcomm", "baseline"]
    assert capfd.readouterr().out.count("the other checkout") == 2


def test_each_point_is_shown_beside_its_own_target(capsys):
    seconds = {"ringcomm": 2e-6, "mpi-shm": 1e-6, "baseline": 3e-6}
    points = [("all_reduce", 1 << 10), ("all_reduce", 1 << 16), ("gather", 1 << 10), ("scan", 1024)]
    compare.show([{"collective": c, "ranks": 2, "bytes": n, "seconds": seconds} for c, n in points])
    shown = capsys.readouterr().out
    assert "all_reduce | ringcomm against mpi-shm | 0.50 (≥ 0.3) | **0.50 (≥ 1.3) missed**" in shown
    assert "gather | ringcomm against mpi-shm | 0.50 (≥ 0.2) |  |" in shown
    assert "scan | ringcomm against mpi-shm | 0.50 |" in shown
    assert "scan | ringcomm against baseline | 1.50 (≥ 0.9) |" in shown


def test_results_merge_by_key_but_not_across_machines(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    monkeypatch.setattr(report, "_machine", lambda: {"cores": 2})
    report.save("run", [{"ranks": 2, "old": 1}, {"ranks": 4, "old": 2}], ["ranks"])
    report.save("run", [{"ranks": 2, "new": 0.123456}], ["ranks"])
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert rows == [{"ranks": 2, "new": 0.1235}, {"ranks": 4, "old": 2}]
    monkeypatch.setattr(report, "_machine", lambda: {"cores": 64})
    assert report.save("run", [{"ranks": 8}], ["ranks"]) == [{"ranks": 8}]


def test_a_missed_target_is_marked():
    assert Target(3).beside(3.5) == "3.50 (≥ 3)"
    assert Target(3).beside(2.5) == "**2.50 (≥ 3) missed**"
    assert Target(10, ceiling=True).beside(12, " ms") == "**12.0 ms (≤ 10 ms) missed**"
