import pytest

from tests.support.models import make_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Without the hub's tokenizer, so that `make gpu` needs no network."""
    return make_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def small_vocabulary(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("small"), vocab_size=24, initializer_range=0.2)


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=40)
