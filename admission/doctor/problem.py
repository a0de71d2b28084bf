from typing import NamedTuple


class Problem(NamedTuple):
    where: str
    what: str
    fix: str
    # Requests fail or are judged or billed wrongly. Otherwise the guard only works less well.
    is_fault: bool = True
