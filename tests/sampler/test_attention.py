"""Each backend that runs here against plain attention, over mixed steps and dirty pages."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sampler.model.attention import native
from sampler.model.attention.backend import States
from sampler.model.attention.native import NativeAttention
from sampler.model.attention.portable import PortableAttention
from sampler.model.batch import Batch
from tests.support.engines import DEVICE, staging_on

PAGE = 16


def plainly(query, keys, values, window):
    behind = torch.arange(len(keys))[-len(query) :, None] - torch.arange(len(keys))
    seen = (behind >= 0) & (behind < (window or len(keys)))
    states = (each.transpose(0, 1) for each in (query, keys, values))
    return scaled_dot_product_attention(*states, seen, scale=0.3, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        (NativeAttention, torch.float32, 1e-4),
        (NativeAttention, torch.bfloat16, 0.03),
        (PortableAttention, torch.float32, 1e-4),
    ],
)
@pytest.mark.parametrize("window", [None, 1, 37])
@pytest.mark.parametrize(("heads", "size"), [((9, 3, 3), 64), ((7, 1, 1), 24), ((2, 2, 2), 8)])
def test_it_reads_each_runs_own_history(
    monkeypatch, backend, dtype, tolerance, window, heads, size
):
    monkeypatch.setattr(native, "HAS_MATRIX_UNIT", True)
    monkeypatch.setattr(native, "DEEP_COUNT", 32)
    monkeypatch.setattr(native, "DEEP_LENGTH", 320)
    choose, device = (
        random.Random(0),
        torch.device(DEVICE if backend is PortableAttention else "cpu"),
    )
    torch.manual_seed(0)
    # What an earlier job left in a page must never be read.
    keys, values = torch.full((2, 300, PAGE, heads[1], size), torch.nan, device=device, dtype=dtype)
    free = choose.sample(range(1, 300), 299)

    def step(runs):
        """A run is the states so far, their pages, and a count of new tokens."""
        batch, new = Batch(), []
        for history, pages, count in runs:
            history.append(torch.randn(count, sum(heads), size).to(dtype))
            length = sum(map(len, history))
            pages += [free.pop() for _ in range(-(-length // PAGE) - len(pages))]
            batch.add([0] * count, length, pages)
            new.append(history[-1])
        staging = staging_on(device)
        staging.begin()
        attend = backend(batch.layout(PAGE), staging)
        staging.send()
        result = attend(
            States(*torch.cat(new).to(device).split(heads, 1)), keys, values, 0.3, window
        )
        for (history, _, count), got in zip(runs, result.split([*map(len, new)]), strict=True):
            query, *others = torch.cat(history).float().split(heads, 1)
            assert torch.allclose(
                got.cpu().float(), plainly(query[-count:], *others, window), atol=tolerance
            )

    def branches(trunk, count):
        return [(trunk[0].copy(), trunk[1].copy()) for _ in range(count)]

    trunk = ([], [])
    step([(*trunk, 20 * PAGE)])
    forks = branches(trunk, 3)
    step([(*fork, count * PAGE) for fork, count in zip(forks, (23, 1, 2), strict=True)])
    runs = [*branches(forks[0], 5), *branches(forks[1], 2), forks[2], ([], []), ([], [])]
    for _ in range(4):
        step([(*run, choose.choice([1, 1, 1, 1, 2, 17, 49])) for run in runs])
    step([(*run, 1) for run in runs])
    # More that decode after one prefix than a tile holds, with other runs among them.
    runs = [*branches(forks[1], 49), ([], [])]
    step([(*run, 3) for run in runs])
    step([(*run, 5 if place == 2 else 1) for place, run in enumerate(runs)])
