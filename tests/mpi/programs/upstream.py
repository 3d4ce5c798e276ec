"""Runs modules of mpi4py's own tests, and prints the names of those that pass on every rank."""

import json
import sys
import unittest

from mpi4py import MPI


def flatten(suite):
    for each in suite:
        yield from flatten(each) if isinstance(each, unittest.TestSuite) else [each]


sys.path.insert(0, sys.argv[1])
passed = set()
for test in flatten(unittest.defaultTestLoader.loadTestsFromNames(sys.argv[2:])):
    test.run(result := unittest.TestResult())
    for _, text in (result.errors + result.failures)[:1]:
        print(test.id(), text, file=sys.stderr)
    if result.wasSuccessful() and not result.skipped:
        passed.add(test.id())
everywhere = set.intersection(*MPI.COMM_WORLD.allgather(passed))
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps(sorted(everywhere)))
