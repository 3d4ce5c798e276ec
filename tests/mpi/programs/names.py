"""Looks for each public name of the real mpi4py in the stand-in."""

import mpi4py
import numpy as np
import pytest

from ringcomm import mpi as ours

mpi4py.rc.initialize = False
from mpi4py import MPI as real  # noqa: E402

NEVER_MADE = {"File", "Session", "Graphcomm", "Distgraphcomm", "Grequest", "Errhandler"}
ONLY_IN_C = {"f2py", "py2f", "fromhandle", "fromint", "toint", "handle"}


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


for name in public(real):
    if not hasattr(ours, name):
        with pytest.raises(NotImplementedError, match=name):
            getattr(ours, name)
    elif isinstance(kind := getattr(real, name), type) and name not in NEVER_MADE:
        mine = ours.pickle if name == "Pickle" else getattr(ours, name)
        assert not public(kind) - public(mine) - ONLY_IN_C, name

with pytest.raises(NotImplementedError, match=r"Cartcomm\.indegree"):
    print(ours.Cartcomm().indegree)
refused = ours.Open_port  # which a package may import, and never call
with pytest.raises(NotImplementedError, match="Open_port"):
    refused()
row = ours.FLOAT64_T.Create_vector(2, 1, 3)
assert (row.true_ub, row.Create_dup().size, row.is_named) == (32, 16, False)
assert ours.buffer(np.ones(2)).toreadonly().readonly
assert ours.buffer(b"ab").format == real.buffer(b"ab").format
hints = ours.Info.Create({"a": "1", "b": "2"})
assert [hints.Get_nthkey(n) for n in range(hints.Get_nkeys())] == ["a", "b"]
