import netns
import pytest
from jobs import Mpi
from ray_cluster import ray  # noqa: F401


@pytest.fixture(scope="module")
def hosts():
    with netns.Network(2) as network:
        yield network.hosts


@pytest.fixture(params=["openmpi", "mpich"])
def mpi(request):
    return Mpi(request.param)
