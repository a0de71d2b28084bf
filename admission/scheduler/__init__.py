"""Which request runs next, and where. It does no I/O. README.md in this folder explains it."""
