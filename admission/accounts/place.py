"""Where the record of usage is kept when no flag says so."""

import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)

FILE_NAME = "admission-usage.sqlite"


def default_store(policy: Path | None) -> Path:
    """Beside the policy, so that its budgets are the same from whichever folder it is started."""
    return (policy.parent if policy else Path()).absolute() / FILE_NAME


def can_keep(store: Path) -> bool:
    return os.access(store.parent, os.W_OK)


def adopt_earlier(store: Path) -> None:
    """A store in the current folder, where version 0.3 kept it, is linked to and goes on."""
    earlier = default_store(None)
    if earlier.is_file() and not os.path.lexists(store):
        store.symlink_to(earlier)
        log.info("Linked %s to the record of usage in this folder.", store)
