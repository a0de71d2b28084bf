"""What a request is judged for and waits for: our sampler, or somebody else's engines."""

from admission.engines.backend import Backend
from admission.engines.external.backend import External
from admission.engines.sampler.backend import Sampler

__all__ = ["Backend", "External", "Sampler"]
