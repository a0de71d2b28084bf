"""Compiled kernels are kept on disk."""

import pytest

from sampler.model import native
from tests.support.processes import program


@pytest.fixture
def start_anew(tmp_path, monkeypatch):
    """Compiles as a new process would, and returns each file of the cache with its inode."""
    program("gcc")
    monkeypatch.setattr(native, "_folder", lambda: tmp_path)

    def start(**constants):
        assert native.compiled.__wrapped__("layers.c", **constants).gate
        return {path: path.stat().st_ino for path in tmp_path.iterdir()}

    return start


def test_a_second_start_builds_nothing_unless_the_constants_differ(start_anew):
    first = start_anew(BFLOAT16=0)
    assert len(first) == 1
    assert start_anew(BFLOAT16=0) == first
    assert first.items() < start_anew(BFLOAT16=1).items()
