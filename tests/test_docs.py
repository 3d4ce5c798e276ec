"""The manual's code runs, its links lead somewhere, and the examples print what they should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ringcomm.algorithms.registry import ALGORITHMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    )
]


def python(*arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def launch(ranks, script, *flags, cwd=ROOT):
    return python("-m", "ringcomm", "run", "-n", ranks, *flags, script, cwd=cwd)


@pytest.mark.parametrize("code", SAMPLES)
def test_sample_runs_on_two_ranks(code, tmp_path):
    if "torch" in code:
        pytest.importorskip("torch")
    (tmp_path / "sample.py").write_text(code, "utf-8")
    launch(2, "sample.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text("utf-8"))
    assert [a for name, a in links if a not in anchors(page.parent / name if name else page)] == []


def test_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+\.md)", PAGES[0].read_text("utf-8")))
    assert listed == {page.name for page in PAGES[1:]}


def test_table_of_algorithms_is_the_registry():
    text = (ROOT / "docs" / "algorithms.md").read_text("utf-8")
    assert re.findall(r"^\| `(\w+)` \| `(\w+)` \| (.+?) \| (.+?) \|", text, re.M) == [
        (each.collective, each.name, each.steps, each.traffic)
        for known in ALGORITHMS.values()
        for each in known.values()
    ]


@pytest.mark.parametrize("backend", ["auto", "tcp"])
def test_hello(backend):
    output = launch(4, "examples/hello.py", "--env", f"RINGCOMM_BACKEND={backend}")
    assert "[60 64 68 72]" in output
    transport = "shm" if backend == "auto" and sys.platform == "linux" else "tcp"
    assert len(re.findall(rf"all correct; rank \d is reached by {transport}", output)) == 4


def test_scheduler():
    results = dict(re.findall(r"(\w+) = (\S+)", launch(3, "examples/scheduler.py")))
    assert results == {"pi": "3.14", "mean": "0.50", "area": "0.25"}


def test_blocking():
    assert python("examples/blocking.py").count("83333.25") == 4


def test_farm():
    assert "9592 primes below 100000, in 40 tasks" in launch(3, "examples/farm.py")


def test_heat_draws_on_three_ranks_what_it_does_on_one(tmp_path):
    pictures = []
    for ranks in 1, 3:
        launch(ranks, ROOT / "examples" / "heat.py", cwd=tmp_path)
        pictures.append((tmp_path / "heat.png").read_bytes())
    assert pictures[0] == pictures[1]
    assert len(pictures[0]) > 10_000
