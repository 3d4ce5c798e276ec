import json

import pytest

from bench import report, tasks
from bench.interleave import Budget, Contender, time_all
from bench.pool import start_pool
from bench.report import Target


def test_every_contender_is_timed_and_the_ranks_leave_cleanly():
    with start_pool("ringcomm", 2) as pool:
        contenders = {
            "whole": Contender(pool, {"algorithm": "ring"}),
            "fused": Contender(pool, {"pieces": 7, "how": "fused"}),
        }
        for typical in (False, True):
            times = time_all(contenders, Budget(2, 0.002, typical), "all_reduce", 4096)
            assert list(times) == ["whole", "fused"]
            assert min(times.values()) > 0
        assert len(pool.ask(tasks.watch_call, options={})) == 2
    assert [process.returncode for process in pool.processes] == [0, 0]


def test_a_wrong_result_stops_a_comparison(capfd):
    with start_pool("ringcomm", 2) as pool, pytest.raises(RuntimeError, match="failed"):
        time_all({"max": Contender(pool, {"op": "max"})}, Budget(1, 0.002), "all_reduce", 4096)
    assert "differ from numpy's answer" in capfd.readouterr().err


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
