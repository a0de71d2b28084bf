"""A step's inputs, collected in one fixed buffer and uploaded together."""

import numpy as np
import torch

# Holds a full step's tables, and penalties for some 600,000 tokens.
BUFFER_BYTES = 8 << 20
ALIGNMENT = 16


class Staging:
    """Arrays of the same sizes, put in the same order, get the same addresses in every step."""

    def __init__(self, device: torch.device) -> None:
        pinned = device.type == "cuda"
        self._host = torch.zeros(BUFFER_BYTES, dtype=torch.uint8, pin_memory=pinned)
        self._device = torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._used = 0

    def begin(self) -> None:
        self._used = 0

    def put(self, array: np.ndarray) -> torch.Tensor:
        """The array's place on the device, which holds it once `send` has been called."""
        source = torch.from_numpy(np.ascontiguousarray(array))
        start, end = self._used, self._used + array.nbytes
        if end > BUFFER_BYTES:
            return source.to(self._device.device)
        self._host.numpy()[start:end] = source.numpy().reshape(-1).view(np.uint8)
        self._used = end + -end % ALIGNMENT
        return self._device[start:end].view(source.dtype).view(array.shape)

    def send(self) -> None:
        # It waits for the copy, so that the next step may write to the host's buffer at once.
        self._device[: self._used].copy_(self._host[: self._used])
