import pytest
from harness import reserved_port
from meetings import Meeting


@pytest.fixture
def job():
    with reserved_port() as port, Meeting("127.0.0.1", port) as meeting:
        yield meeting
