import random

import pytest
import torch

from admission.v1.generation_pb2 import FINISH_REASON_NO_ALLOWED_TOKEN
from sampler.decoding.adjust import Adjustment
from sampler.decoding.rules import Rules
from sampler.decoding.sequence import Sequence
from tests.support.engines import DEVICE, job, run, shared_engine, staged
from tests.support.models import BANANA


def masked(*rows):
    """The tokens that are masked in each row of one batch. A row is (banned, output)."""
    logits = torch.zeros(len(rows), 600, device=DEVICE)
    sequences = [Sequence(Rules(job(banned=banned), None), None, made) for banned, made in rows]
    staged(Adjustment, sequences, logits)
    return [set(row.isinf().nonzero().flatten().tolist()) for row in logits]


def test_sequences_that_share_a_first_token_mask_both_endings():
    assert masked(([[522, 2], [522, 3]], [7, 522])) == [{2, 3}]


def test_sequences_whose_first_tokens_are_neighbours_mask_only_their_own_endings():
    banned = [[524, 2], [523, 3]]
    assert masked((banned, [524]), (banned, [523]), (banned, [522])) == [{2}, {3}, set()]


@pytest.mark.parametrize("seed", range(100))
def test_masks_are_those_of_a_naive_search(seed):
    choose = random.Random(seed)

    def tokens(least, most):
        return choose.choices(range(520, 525), k=choose.randint(least, most))

    rows = [([tokens(1, 4) for _ in range(choose.randint(0, 12))], tokens(0, 6)) for _ in range(16)]
    assert masked(*rows) == [
        {ban[-1] for ban in banned if [*output, ban[-1]][-len(ban) :] == ban}
        for banned, output in rows
    ]


def test_a_ban_looks_at_the_output_and_not_at_the_prompt(tiny):
    (choice,) = run(
        shared_engine(tiny), job([5, 522], banned=[[522, 9]], logit_bias={9: 100}, max_tokens=1)
    )
    assert choice.token_ids == [9]


@pytest.mark.parametrize(
    "path", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 4}, {"beam_width": 3}], ids=str
)
def test_a_dead_end_finishes_and_releases_its_held_text(tiny, path):
    dead_end = job(
        allowed_token_ids=[BANANA], banned=[[BANANA] * 3], stop=["nana!"], logprobs=2, **path
    )
    (choice,) = run(shared_engine(tiny), dead_end)
    assert (choice.text, choice.finish_reason) == (" banana banana", FINISH_REASON_NO_ALLOWED_TOKEN)


def test_a_search_with_too_few_ways_to_go_still_finishes_every_choice(tiny):
    beams = run(shared_engine(tiny), job(beam_width=4, n=4, allowed_token_ids=[8, 9], max_tokens=1))
    assert sorted(list(beam.token_ids) for beam in beams) == [[], [], [8], [9]]
    assert all(beam.finish_reason for beam in beams)
