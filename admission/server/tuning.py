"""Settings of the interpreter that keep a large request from pausing the small ones."""

import ctypes
import gc
import platform
import sys

from admission.bounds.table import MIB

# How soon a thread that judges a large request must give the event loop its turn.
SWITCH_SECONDS = 0.0005
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    # What is loaded by now lives for good. Scanning it again would only add pauses.
    gc.collect()
    gc.freeze()
    # A message is copied several times with the GIL held. Reusing that memory, where glibc
    # would hand it back and fault it in again, nearly halves the pause.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 16 * MIB)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * MIB)
