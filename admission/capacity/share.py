"""One tenant's counter in a fair queue: the tokens that it has been served, over its weight.

A request that starts is counted in advance, for its prompt and its tenant's usual output, since
a guard learns the real output only at the end. Then the difference is settled, so a generous
max_tokens costs nothing unless it is used.
"""

from admission.capacity.lease import Lease, Usage

# The weight of the newest sample in a running mean.
SMOOTHING = 0.2
# A tenant's usual output, until its first request has ended.
FIRST_OUTPUT = 256.0


class Share:
    def __init__(self) -> None:
        self._served = 0.0
        self._in_advance = 0.0
        self._usual_output = FIRST_OUTPUT

    @property
    def counter(self) -> float:
        return self._served + self._in_advance

    def lift_to(self, rival: "Share") -> None:
        """Not to the rival's advances: their refunds would put it ahead of a newcomer."""
        self._served = max(self._served, rival._served - self._in_advance)

    def count(self, lease: Lease) -> None:
        """From the moment that a lease gets room to its end."""
        weight, cost = lease.tenant.weight, lease.measured.cost
        advance = (cost.prompt_tokens + min(cost.output_tokens, self._usual_output)) / weight
        self._in_advance += advance

        def use(more: Usage) -> None:
            nonlocal advance
            covered = min(advance, sum(more) / weight)
            advance -= covered
            self._in_advance -= covered
            self._served += sum(more) / weight

        def settle(used: int) -> None:
            self._in_advance -= advance
            if (output := used - cost.prompt_tokens) > 0:
                self._usual_output += SMOOTHING * (output - self._usual_output)

        lease.on_use.append(use)
        lease.on_end.append(settle)
