"""How fast an engine makes tokens, for the requests whose output nobody has counted."""

# The weight of the newest sample in a running mean.
SMOOTHING = 0.2


class Pace:
    def __init__(self) -> None:
        # The engine's own counter is at hand, which tells more than a request's duration does.
        self.followed = False
        self._tokens = self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        """For each running sequence. It is 0 until there is a sample."""
        return self._tokens / self._seconds if self._seconds else 0

    def observe(self, tokens: float, seconds: float) -> None:
        self._tokens += SMOOTHING * (tokens - self._tokens)
        self._seconds += SMOOTHING * (seconds - self._seconds)

    def observe_request(self, tokens: float, seconds: float) -> None:
        if not self.followed:
            self.observe(tokens, seconds)
