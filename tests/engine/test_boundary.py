"""import-linter checks which modules other code imports. This checks what it then reaches for."""

import ast
from pathlib import Path

import ringcomm

SOURCE = Path(ringcomm.__file__).parent
INTERNAL = {"connection", "connections", "endpoint", "matching", "peers", "progress"}
USERS = "gpu", "operations", "torch", "tracing", "rendezvous/generation.py", "rendezvous/monitor.py"
USERS += ("mpi/deadlock.py",)


def reached(source):
    nodes = ast.walk(ast.parse(source))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)} & INTERNAL


def test_no_user_of_the_engine_reaches_for_its_lock_or_connections():
    paths = [*SOURCE.glob("*.py")]
    for user in USERS:
        paths += [SOURCE / user] if user.endswith(".py") else (SOURCE / user).glob("*.py")
    assert {path: found for path in paths if (found := reached(path.read_text()))} == {}
    assert reached("with comm.progress.lock: comm.peers[0].send(frame)") == {"progress", "peers"}
