import pickle
import subprocess
import sys

import ringcomm

ERRORS = {
    "DistributedError": ["Exception"],
    "ConfigurationError": ["DistributedError", "ValueError"],
    "NotInitializedError": ["DistributedError"],
    "RendezvousError": ["DistributedError"],
    "AuthenticationError": ["RendezvousError"],
    "CommunicationError": ["DistributedError"],
    "PeerLostError": ["CommunicationError"],
    "MismatchError": ["CommunicationError"],
    "CollectiveTimeoutError": ["CommunicationError", "TimeoutError"],
    "AbortedError": ["CommunicationError"],
    "ProtocolError": ["CommunicationError"],
}
OTHERS = """Backend BackendConfig NcclConfig ProcessGroup RcclConfig ReduceOp RendezvousServer
Request Status TcpBackend TcpConfig Tls Window WorldInfo connect invite register_type spawn stats
wait_any"""


def test_the_exported_names():
    assert sorted(ringcomm.__all__) == sorted([*ERRORS, *OTHERS.split()])
    for name in ringcomm.__all__:
        assert getattr(ringcomm, name).__name__ == name
    assert " ".join(ringcomm.ReduceOp.__members__) == "SUM PRODUCT MIN MAX AVG BAND BOR BXOR"
    assert callable(ringcomm.sync.connect)
    assert callable(ringcomm.testing.local_groups)


def test_the_error_tree():
    for name, bases in ERRORS.items():
        kind = getattr(ringcomm, name)
        assert [base.__name__ for base in kind.__bases__] == bases
        if issubclass(kind, ringcomm.CommunicationError):
            copy = pickle.loads(pickle.dumps(kind("text", ranks=[2, 1])))
            assert (type(copy), str(copy), copy.ranks) == (kind, "text", [1, 2])


SCRIPT = """
import logging, sys, numpy, ringcomm
assert ringcomm.window.EpochError
with ringcomm.sync.connect() as group:
    group.all_reduce(numpy.ones(3, "f2"))
    group.all_gather_object(1)
print(*{"torch", "click", "rich", "cloudpickle"} & set(sys.modules), *logging.root.handlers)
"""


def test_the_core_imports_nothing_heavy_and_configures_no_logging():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "\n"
