"""JAX fixes its number of devices when it starts, so these tests run in a process of their own, which has four."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


def simulate_devices():
    import jax

    from tests.conftest import share_traced_programs  # importing it also turns on the checks of shape annotations

    share_traced_programs()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=simulate_devices) as pool:
        yield pool


@pytest.fixture(autouse=True)
def run_in_the_worker(request, worker):
    def run(test, **arguments):
        worker.submit(test, **arguments).result()

    request.node.obj = functools.wraps(request.function)(functools.partial(run, request.function))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    from tests.parallel.family import write_family

    return write_family(tmp_path_factory.mktemp("family"))
