import pytest

from sampler import threads


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000\n"}, 32),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
    ],
)
def test_threads_follow_the_cores_the_affinity_and_the_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _pid: range(32), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.usable_cpus(tmp_path) == cpus


def test_a_core_that_another_process_takes_is_given_up_until_it_is_free(monkeypatch):
    # Seconds of the clock, of our own CPU time, and of idle cores.
    readings = iter(
        [(0, 0, 0), (1, 3.8, 0), (2, 7.1, 0), (3, 10.1, 0), (4, 13.1, 0.9), (5, 13.1, 60)]
    )
    monkeypatch.setattr(threads.Threads, "_times", staticmethod(lambda: next(readings)))
    monkeypatch.setattr(threads, "LOOK_SECONDS", 0)
    keeper = threads.Threads(4, (counts := []).append)
    for _ in range(5):
        keeper.fit()
    assert counts == [4, 4, 3, 3, 4, 4]
