"""Settings of the interpreter that keep a large request from pausing the small ones."""

import gc
import sys

# How soon a thread that judges a large request must give the event loop its turn.
SWITCH_SECONDS = 0.0005


def tune_interpreter() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    # What is loaded by now lives for good. Scanning it again would only add pauses.
    gc.collect()
    gc.freeze()
