import netns
import pytest
from jobs import Jobs, Mpi
from ray_cluster import ray  # noqa: F401


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def hosts():
    with netns.Network(2) as network:
        yield network.hosts


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request):
    return Mpi(request.param)
