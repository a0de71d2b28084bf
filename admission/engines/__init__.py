"""What a request is judged for and waits for: our sampler, or somebody else's engine."""

from admission.engines.engine import Engine
from admission.engines.external import External
from admission.engines.sampler import Sampler

__all__ = ["Engine", "External", "Sampler"]
