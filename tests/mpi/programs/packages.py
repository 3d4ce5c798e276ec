"""Small programs on packages that use mpi4py. Rank 0 prints a list of numbers."""

import json
import sys

import numpy as np
from mpi4py import MPI


def log_density(x):
    return -0.5 * x @ x


def with_emcee():
    import emcee
    from schwimmbad import MPIPool

    with MPIPool() as pool:
        np.random.seed(0)
        sampler = emcee.EnsembleSampler(8, 2, log_density, pool=pool)
        sampler.run_mcmc(np.random.randn(8, 2), 30)
        return sampler.get_chain()[-1]


def sample(_, state, specs):
    points = np.zeros(12, specs["out"])
    points["x"] = np.linspace(0, 3, 12)
    return points, state


def simulate(points, state, specs):
    return np.array([np.sin(points["x"][0])], specs["out"]), state


def with_libensemble():
    from libensemble.alloc_funcs.give_sim_work_first import give_sim_work_first
    from libensemble.libE import libE

    simulator = {"sim_f": simulate, "in": ["x"], "out": [("y", float)]}
    generator = {"gen_f": sample, "out": [("x", float)], "batch_size": 12}
    states = {worker: {} for worker in range(MPI.COMM_WORLD.size)}
    allocator, options = {"alloc_f": give_sim_work_first}, {"comms": "mpi"}
    history, *_ = libE(simulator, generator, {"sim_max": 12}, states, allocator, options)
    return None if MPI.COMM_WORLD.rank else history["y"][:12]


def with_fft():
    from mpi4py_fft import PFFT, newDistArray

    transform = PFFT(MPI.COMM_WORLD, (8, 7, 6), dtype=float)
    u = newDistArray(transform, False)
    u[...] = np.random.default_rng(0).random((8, 7, 6))[u.local_slice()]
    spectrum = transform.forward(u).copy()
    assert np.allclose(transform.backward(spectrum), u)
    return abs(spectrum)


def with_pylops():
    import pylops
    import pylops_mpi

    matrix = np.random.default_rng(MPI.COMM_WORLD.rank).random((9, 4))
    blocks = pylops_mpi.MPIBlockDiag([pylops.MatrixMult(matrix)])
    x = pylops_mpi.DistributedArray.to_dist(np.arange(4.0 * MPI.COMM_WORLD.size) ** 2)
    solved = pylops_mpi.cgls(blocks, blocks @ x, x0=x.zeros_like(), niter=30, tol=0)[0]
    slope = pylops_mpi.MPIFirstDerivative(x.global_shape, dtype=float) @ x
    return [*solved.asarray(), *slope.asarray(), *np.ravel(x.norm())]


def with_futures():
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor() as pool:
        return [*pool.map(log_density, np.arange(40.0).reshape(20, 2)), pool.num_workers]


if __name__ == "__main__":
    numbers = globals()[f"with_{sys.argv[1]}"]()
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(np.ravel(numbers).tolist()))
