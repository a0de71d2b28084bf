"""Seconds that a 70B model in 16 bits takes on four H100s, as a roofline from data sheets.

They were never checked against that hardware, so trust ratios, and call them simulated.
"""

READ_WEIGHTS = 14e-3  # 140 GB at 4 x 2.5 TB/s
COMPUTE_TOKEN = 64e-6  # 140 GFLOP at 4 x 550 TFLOP/s
READ_CACHED_TOKEN = 33e-9  # 320 KiB
ATTEND_PAIR = 1.3e-9  # 2.6 MFLOP for each query and key


def step_seconds(scheduled):
    """`scheduled` has, for each request, the tokens that it has computed and those it now does."""
    compute = max(READ_WEIGHTS, sum(count for _, count in scheduled) * COMPUTE_TOKEN)
    return compute + sum(
        max(computed * READ_CACHED_TOKEN, count * (computed + count / 2) * ATTEND_PAIR)
        for computed, count in scheduled
    )
