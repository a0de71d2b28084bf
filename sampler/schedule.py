"""Sharing a step's prefill budget among the prompts that wait for it."""

from sampler.decoding.group import Group

# Around this depth, attending to what came before costs a token as much as the weights do.
DOUBLING_DEPTH = 2048
# The share of the budget that is kept for the oldest prompt, so that it can't starve.
OLDEST_SHARE = 0.25


def share_prefill(groups: list[Group], budget: int) -> dict[Group, int]:
    """Tokens of each prompt for this step. The shortest go first: they wait behind nothing long."""
    waiting = [group for group in groups if group.unfilled]
    if not waiting:
        return {}
    chunks: dict[Group, int] = {}
    filling: dict[bytes, Group] = {}

    def grant(group: Group, allowance: float) -> float:
        # Of prompts that go on alike, one computes, and the others find its pages in the cache.
        if (key := group.next_key) and filling.setdefault(key, group) is not group:
            return 0
        price = 1 + group.prefilled / DOUBLING_DEPTH
        had = chunks.get(group, 0)
        count = min(group.unfilled - had, max(int(allowance / price), 0 if chunks else 1))
        if count:
            chunks[group] = had + count
        return count * price

    left = budget - grant(waiting[0], budget * OLDEST_SHARE)
    for group in sorted(waiting, key=lambda group: group.unfilled):
        left -= grant(group, left)
    return chunks
