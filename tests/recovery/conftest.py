import pytest
from faulting import Board
from jobs import Jobs


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path)


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started
