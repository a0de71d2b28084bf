"""What is unread in an engine, from the counters of its page."""

import pytest

from admission.capacity.shared_prefill import SharedPrefill


def after_a_prompt_read_at(speed):
    prefill = SharedPrefill()
    prefill.see(1_000_000, 0, 0)
    prefill.see(0, 1_000_000, 1_000_000 / speed)
    return prefill


def test_reading_is_predicted_but_only_the_page_finishes_a_second_prompt():
    prefill = after_a_prompt_read_at(10_000)
    prefill.see(20_000, 0, 200)
    prefill.see(20_000, 0, 200)
    assert prefill.left(201) == pytest.approx(30_000, rel=0.01)
    prefill.see(0, 0, 205)
    assert prefill.left(205) == pytest.approx(20_000)
    prefill.see(0, 40_000, 205.1)
    assert prefill.left(205.1) == 0


def test_aborted_prompts_are_forgotten_beside_a_trickle_of_others():
    prefill = after_a_prompt_read_at(10_000)
    for _ in range(3):
        prefill.see(10_000, 0, 200)
    for second in range(201, 215):
        prefill.see(200, 200, second)
    assert prefill.unread <= 200


def test_an_engine_that_is_far_slower_than_the_first_guess_is_learned():
    prefill = SharedPrefill()
    # Each prompt takes 40 seconds, and the page is read twice a second.
    for page in range(81 * 40 + 1):
        prefill.see(20_000 * (page % 81 == 0), 20_000 * (page % 81 == 80), page / 2)
    assert prefill.left(page / 2 + 20) == pytest.approx(10_000, rel=0.3)
