"""Everyday MPI programs, written as a new user would. Each checks its own answer."""

from pathlib import Path

import pytest

from tests.test_docs import launch


@pytest.mark.parametrize(
    ("name", "ranks", "backend"),
    [
        ("heat", 4, "auto"),
        ("cg", 2, "auto"),
        ("farm", 3, "tcp"),
        ("argmin", 3, "auto"),
        ("samplesort", 3, "tcp"),
    ],
)
def test_the_program_finds_its_answer_right(name, ranks, backend):
    script = Path(__file__).with_name(f"{name}.py")
    assert launch(ranks, script, "--env", f"RINGCOMM_BACKEND={backend}").count("ok") == ranks
