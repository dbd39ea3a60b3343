"""A Ray instance of two CPUs on the loopback address. Commands that a test starts attach to it, and to no other."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.batch.conftest import ROOT

TOKEN = secrets.token_hex()  # or Ray would make one, and keep it in the home folder


@contextmanager
def local_ray():
    # Ray's sockets need a shorter path than pytest's folders have.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, keeps Ray on the loopback address
        patch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # as in the tests' own process
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        patch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'kernels'}", prepend=os.pathsep)
        ray = pytest.importorskip("ray", reason="needs the ray extra")
        # Even without a dashboard or usage statistics, that server asks the clouds' metadata addresses where it runs.
        with mock.patch("ray._private.node.Node.start_api_server"):
            instance = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**28)
        with instance:
            patch.setenv("RAY_ADDRESS", instance.address_info["gcs_address"])
            yield ray
