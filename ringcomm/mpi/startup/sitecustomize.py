"""What happens when a rank imports `mpi4py.MPI`: it gets ringcomm's, or else perhaps a warning.

`ringcomm run` puts this directory on the ranks' `PYTHONPATH`, so that Python runs this file as it
starts. Nothing of ringcomm is loaded until `mpi4py.MPI` is asked for.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_NAME = "mpi4py.MPI"


class _Importer:
    """The finder and the loader of one module, which `load` puts into `sys.modules` or fills."""

    name = _NAME

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name != _NAME) if name == self.name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None


class _StandIn(_Importer):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[_NAME] = import_module("ringcomm.mpi")


class _Options(ModuleType):
    """`mpi4py.rc`"""

    def __call__(self, **options: object) -> None:
        vars(self).update(options)


class _Package(_Importer):
    """Comes after the other finders, so it only acts where mpi4py is not installed."""

    name = "mpi4py"

    def exec_module(self, module: ModuleType) -> None:
        sys.modules["mpi4py.rc"] = options = _Options("mpi4py.rc")
        vars(module).update(rc=options, __version__="4.1.0", __all__=["MPI"])


class _Warner(_Importer):
    def exec_module(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        del sys.modules[_NAME]
        real = import_module(_NAME)
        if not real.Is_initialized() or real.COMM_WORLD.Get_size() == 1:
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
    sys.meta_path[:] = _StandIn(), *sys.meta_path, _Package()


def _start() -> None:
    """Then run the `sitecustomize` that this one hides, if there is one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if os.environ.get("RINGCOMM_REPLACE_MPI") == "1":
        replace_mpi4py()
    elif os.environ.get("WORLD_SIZE", "1") != "1":
        sys.meta_path.insert(0, _Warner())
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        import_module(__name__)


if __name__ == "sitecustomize":
    _start()
