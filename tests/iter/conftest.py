import contextlib
import functools
import pathlib
import sys
import types

import cloudpickle
import pytest
from ray_cluster import cluster_of

import coterie.iter

_HERE = pathlib.Path(__file__).parent
_cleanup = contextlib.ExitStack()


@functools.cache
def _cluster():
    _cleanup.callback(_cluster.cache_clear)
    return _cleanup.enter_context(cluster_of({"only": 1}))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """One cluster serves this folder. Other folders start their own."""
    if nextitem is None or nextitem.path.parent != _HERE:
        _cleanup.close()


@pytest.fixture
def ray(request):
    """The `ray` module, connected to a cluster with one CPU."""
    module = _cluster()
    module.cloudpickle.register_pickle_by_value(request.module)
    return module


@pytest.fixture(autouse=True)
def _by_value(request):
    """As a script's functions travel. It also spares each worker the import of pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])


def _constructors(engine):
    names = ("from_items", "from_range", "from_iterators")
    made = {name: functools.partial(getattr(coterie.iter, name), engine=engine) for name in names}
    return types.SimpleNamespace(name=engine, **made)


@pytest.fixture
def local():
    """The constructors, on the local engine."""
    return _constructors("local")


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def engine(request):
    """The constructors, on each engine."""
    if request.param == "ray":
        request.getfixturevalue("ray")
    return _constructors(request.param)
