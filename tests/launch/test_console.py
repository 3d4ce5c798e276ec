import contextlib
import io
import random
import time

import pytest

from ringcomm.launch.console import Console


@pytest.mark.parametrize("seed", range(20))
def test_lines_stay_whole_however_they_are_cut_and_interleaved(seed, capsysbinary):
    rng = random.Random(seed)
    written = [rng.randbytes(3000) + b"\n" for _ in range(3)]
    console, rest = Console(3), dict(enumerate(written))
    while rest:
        rank, size = rng.choice(list(rest)), rng.randint(1, 400)
        console.write(rank, "stdout", rest[rank][:size])
        rest[rank] = rest[rank][size:]
        rest = {rank: data for rank, data in rest.items() if data}
    shown = capsysbinary.readouterr().out.split(b"\n")[:-1]
    for rank, data in enumerate(written):
        assert b"".join(s[4:] + b"\n" for s in shown if s.startswith(b"[%d] " % rank)) == data


def test_an_unfinished_line_is_shown_and_then_continued_or_broken(capsys, monkeypatch):
    console = Console(11)
    console.write(0, "stdout", b"loading")
    assert capsys.readouterr().out == ""
    with monkeypatch.context() as later:
        now = time.monotonic()
        later.setattr(time, "monotonic", lambda: now + 1)
        console.show_overdue()
        console.write(0, "stdout", b"...")
        later.setattr(time, "monotonic", lambda: now + 2)
        console.show_overdue()
    console.write(10, "stdout", b"hello\n")
    console.write(0, "stdout", b"done")
    console.finish()
    assert capsys.readouterr().out == "[ 0] loading...\n[10] hello\n[ 0] done\n"


def test_a_stream_that_takes_only_text():
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        Console(1).write(0, "stdout", "é".encode() + b"\xff\n")
    assert notebook.getvalue() == "[0] é\\xff\n"
