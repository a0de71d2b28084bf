"""Settings of the interpreter that keep a large request from pausing the small ones."""

import gc
import sys

# How soon a thread that judges a large request must give the event loop its turn.
SWITCH_SECONDS = 0.0005
# Nearly all that a request allocates is freed by reference counts. At Python's own 700, a burst of
# open calls is scanned over and over.
ALLOCATIONS_PER_COLLECTION = 20_000


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    # What is loaded by now lives for good. Scanning it again would only add pauses.
    gc.collect()
    gc.freeze()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
