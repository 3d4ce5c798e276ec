import contextlib
import os
import pty
import re

import pytest

from tests.launch.processes import lines, run, write_script

SOURCE = """
    import sys, ringcomm.sync
    with ringcomm.sync.connect() as group:
        if str(group.rank) in sys.argv[1]:
            breakpoint()
        group.barrier()
"""


@contextlib.contextmanager
def typed(kind, text):
    ours, theirs = pty.openpty() if kind == "terminal" else reversed(os.pipe())
    with open(ours, "wb", 0) as keyboard, open(theirs, "rb") as stdin:
        keyboard.write(text.encode())
        yield stdin


@pytest.mark.parametrize(
    ("kind", "ranks"), [("terminal", "1"), ("terminal", "012"), ("pipe", "02")]
)
def test_breakpoints_in_any_ranks_take_turns_with_the_input(tmp_path, kind, ranks):
    with typed(kind, "p 100 + group.rank\ncontinue\n" * len(ranks)) as stdin:
        done = run("-n", 3, write_script(tmp_path, SOURCE), ranks, stdin=stdin)
    assert re.findall(r"\[(\d)\] (?:\(Pdb\) )?10\1", "\n".join(lines(done))) == list(ranks)


def test_the_users_own_choice_of_debugger_stands(tmp_path):
    script, disabled = write_script(tmp_path, SOURCE), {"PYTHONBREAKPOINT": "0"}
    with typed("terminal", "") as stdin:
        assert lines(run("-n", 2, script, "01", stdin=stdin, env=disabled)) == []
