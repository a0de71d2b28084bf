import socket

import pytest

from tests.support.hops import Hops


@pytest.fixture
def hops():
    with Hops() as running:
        yield running


@pytest.fixture
def dead_port():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield unanswered.getsockname()[1]
