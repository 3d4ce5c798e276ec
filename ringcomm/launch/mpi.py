"""Having each rank run `ringcomm/mpi/startup/sitecustomize.py`, where that can matter."""

import os
from importlib.util import find_spec
from pathlib import Path

_STARTUP = Path(__file__).resolve().parents[1] / "mpi" / "startup"


def mpi_variables(replace: bool, given: dict[str, str]) -> dict[str, str]:
    """What to add to the variables that are `given` to every rank."""
    if not (replace or find_spec("mpi4py")):
        return {}
    path = given.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), path]))}
    return variables | ({"RINGCOMM_REPLACE_MPI": "1"} if replace else {})
