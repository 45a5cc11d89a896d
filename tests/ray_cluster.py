"""The one way that tests start Ray, which left to itself asks cloud metadata addresses.

Import the fixture into a conftest.py. Its nodes have 8 CPUs each, and one resource named "first" or
"second" to pin work with. Both are on this machine's loopback.
"""

import contextlib
import pathlib
import tempfile

import pytest


@pytest.fixture(scope="module")
def ray():
    """The `ray` module, connected to a cluster of two nodes."""
    with cluster_of({"first": 8, "second": 8}) as module:
        yield module


@contextlib.contextmanager
def cluster_of(nodes):
    """The `ray` module, connected to a cluster. `nodes` has each one's name and CPUs."""
    # Not under pytest's folder: the paths of Ray's sockets would be too long.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9/")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        patch.setenv("RAY_TQDM_PATCH_PRINT", "0")  # Or it replaces print for all later tests.
        module = pytest.importorskip("ray")
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        # Ray reads its variable once, and may have been imported already.
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        cluster = Cluster()
        try:
            for name, cpus in nodes.items():
                cluster.add_node(
                    num_cpus=cpus,
                    resources={name: 8},
                    object_store_memory=80 << 20,
                    include_dashboard=False,
                )
            module.init(address=cluster.address, include_dashboard=False)
            yield module
        finally:
            module.shutdown()
            cluster.shutdown()
