"""Weights in the layout that a CPU multiplies fastest.

For a batch of a few rows, torch's default kernel spends most of its time rearranging
the weights, and does so at every call. oneDNN lets that be done once.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

# The batch size that the layout is tuned for.
USUAL_ROWS = 16
# Enough for the last dozen batch sizes. Compiling a kernel again takes under a millisecond.
KERNELS_KEPT = 64

# Such a processor multiplies in bfloat16 several times as fast as in float32.
HAS_MATRIX_UNIT = torch.cpu._is_amx_tile_supported()
# glibc's names for two of its settings.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

Linear = Callable[[torch.Tensor], torch.Tensor]


class PackedLinear(nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(
            weight.detach().contiguous(), USUAL_ROWS
        )
        self.bias = None if bias is None else bias.detach()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, "none", [], ""
        )
        return outputs


def limit_kernel_caches() -> None:
    """Call it before any model runs.

    A kernel is compiled for each layer shape and number of rows. Left alone, oneDNN and
    torch's wrapper of it each keep 1,024, which slowly adds up to some 700 MB.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNELS_KEPT))


def keep_scratch_memory() -> None:
    """Left alone, glibc returns each layer's tensors to the kernel, and faults the next ones in."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)


def linear(weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
    if _packs(weight):
        return PackedLinear(weight, bias).forward
    return partial(nn.functional.linear, weight=weight, bias=bias)


def pack_linear_layers(model: nn.Module) -> None:
    if not _packs(next(model.parameters())):
        return
    # Parents only, so that each layer is freed as soon as it is replaced.
    for parent in [module for module in model.modules() if any(module.children())]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child.weight, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, PackedLinear(child.weight.t(), child.bias))


def _packs(weight: torch.Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    fast_bfloat16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 or fast_bfloat16
