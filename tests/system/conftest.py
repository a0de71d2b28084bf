import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def socket():
    # pytest's own folders can pass the length that a socket's path may have.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "sampler.sock")
