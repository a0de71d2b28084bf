"""What a request is judged for and waits for: our sampler, or somebody else's engines."""

from admission.backends.backend import Backend
from admission.backends.external.backend import External
from admission.backends.sampler.backend import Sampler

__all__ = ["Backend", "External", "Sampler"]
