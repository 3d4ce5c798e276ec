"""Objects as bytes. This is the one place where ringcomm unpickles what another rank has sent."""

import pickle as _pickle
from collections.abc import Iterable
from typing import Any

from ringcomm.errors import AuthenticationError
from ringcomm.mpi import job
from ringcomm.mpi.buffers import buffer


class Pickle:
    """`MPI.pickle.__init__(dill.dumps, dill.loads)` changes how the lower-case calls pickle."""

    def __init__(
        self, dumps: Any = None, loads: Any = None, protocol: Any = None, threshold: Any = None
    ) -> None:
        self._dumps, self._loads = dumps or _pickle.dumps, loads or _pickle.loads
        self.PROTOCOL = _pickle.HIGHEST_PROTOCOL if protocol is None and not dumps else protocol
        self.THRESHOLD = threshold

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, 256 * 1024 if name == "THRESHOLD" and value is None else value)

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any, **options: Any) -> Any:
        if job.group and job.group._backend.config.insecure:
            raise AuthenticationError(
                "MPI's lower-case calls unpickle, which would let anyone run code in a job that is"
                " `insecure`: unset RINGCOMM_INSECURE, and give every rank one RINGCOMM_TOKEN"
            )
        return self._loads(data, **options) if len(data) else None

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        """The buffers of `THRESHOLD` bytes or more are left out of the pickle, and not copied."""
        apart: list[buffer] = []

        def is_in_band(each: _pickle.PickleBuffer) -> bool:
            if is_large := each.raw().nbytes >= (self.THRESHOLD or 0):
                apart.append(buffer(each.raw()))
            return not is_large

        return self._dumps(obj, _pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band), apart

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self.loads(data, buffers=buffers)


pickle = Pickle()
