"""What happens when a rank imports `mpi4py.MPI`: it gets ringcomm's, or else perhaps a warning.

`ringcomm run` puts this directory on the ranks' `PYTHONPATH`, so that Python runs this file as it
starts. Nothing of ringcomm is loaded until `mpi4py.MPI` is asked for.
"""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_NAME = "mpi4py.MPI"


class _Importer:
    """The finder and the loader of one module, which `load` fills or replaces."""

    def __init__(self, name: str, load: Callable[[ModuleType], object]) -> None:
        self.name, self.exec_module, self.create_module = name, load, lambda spec: None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name != _NAME) if name == self.name else None  # type: ignore[arg-type]


def _make_package(module: ModuleType) -> None:
    """For where mpi4py is not installed."""
    options = type("Rc", (ModuleType,), {"__call__": lambda rc, **given: rc.__dict__.update(given)})
    sys.modules["mpi4py.rc"] = options("mpi4py.rc")
    vars(module).update(rc=sys.modules["mpi4py.rc"], __version__="4.1.0", __all__=["MPI"])


def _warn_if_alone(module: ModuleType) -> None:
    sys.meta_path.remove(sys.modules.pop(_NAME).__loader__)  # type: ignore[arg-type]
    if not (real := import_module(_NAME)).Is_initialized() or real.COMM_WORLD.Get_size() == 1:
        import_module("logging").getLogger("ringcomm").warning(
            "this is rank %s of %s, but mpi4py gives it a world of its own: start the job with"
            " `ringcomm run --replace-mpi` to have the ranks work together",
            *map(os.environ.get, ("RANK", "WORLD_SIZE")),
        )


def replace_mpi4py() -> None:
    """From now on, `from mpi4py import MPI` gives `ringcomm.mpi`. mpi4py need not be installed.

    Raises `RuntimeError` if the real `mpi4py.MPI` has been imported.
    """
    if _NAME in sys.modules and sys.modules[_NAME].__name__ == _NAME:
        raise RuntimeError("mpi4py.MPI has been imported: call replace_mpi4py() before that")
    first = _Importer(_NAME, lambda _: sys.modules.update({_NAME: import_module("ringcomm.mpi")}))
    sys.meta_path[:] = first, *sys.meta_path, _Importer("mpi4py", _make_package)


if __name__ == "sitecustomize":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if os.environ.get("RINGCOMM_REPLACE_MPI") == "1":
        replace_mpi4py()
    else:  # the rank's own children have no need of this file
        given = os.environ.pop("PYTHONPATH", here).split(os.pathsep)
        if rest := [each for each in given if each != here]:
            os.environ["PYTHONPATH"] = os.pathsep.join(rest)
        if os.environ.get("WORLD_SIZE", "1") != "1":
            sys.meta_path.insert(0, _Importer(_NAME, _warn_if_alone))
    if PathFinder.find_spec(__name__):  # the one that this one hides
        del sys.modules[__name__]
        import_module(__name__)
