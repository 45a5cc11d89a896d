import pytest
from meetings import Meeting


@pytest.fixture
def job():
    """It meets at the first host of a netns.Network, where every port is free."""
    with Meeting("node0", 29500) as meeting:
        yield meeting
