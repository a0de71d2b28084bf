"""Prints deploy/envoy/ext-proc.yaml, which runs as it is and is also start.sh's template.

start.sh has no Python. So the file holds the lines of each of its features as comments, with a
mark by which sed can switch them on.
"""

from dataclasses import replace
from difflib import SequenceMatcher

from admission.envoy import EnvoyOptions, as_yaml, configuration

HEADER = """\
# Envoy before an engine, with a guard that judges each request, queues it, and charges for it.
#
#   client -> :8080 Envoy -> :8000 engine, or the replica that the guard chooses
#                     \\-> :50051 admission serve --sampler none
#
# Written by `make envoy` from admission/envoy, which gives the reason for each setting.
# docs/envoy.md says how the parts work together. It runs as it is. start.sh sets its addresses,
# and switches on the lines that begin with "#tls", "#mtls" or "#record".
"""
# start.sh fills in the names in angle brackets.
EVERYTHING = EnvoyOptions(tls_secrets="<SECRETS>", tls_to_guard=True, record="<RECORD>")
# A line that two of these leave out gets the later one's mark.
WITHOUT = {
    "#tls": replace(EVERYTHING, tls_secrets=None),
    "#mtls": replace(EVERYTHING, tls_to_guard=False),
    "#record": replace(EVERYTHING, record=None),
}


def shipped_file() -> str:
    lines = _lines(EVERYTHING)
    marked = list(lines)
    for mark, options in WITHOUT.items():
        changes = SequenceMatcher(a=lines, b=_lines(options), autojunk=False).get_opcodes()
        for change, start, end, *_ in changes:
            if change == "delete":
                marked[start:end] = (mark + line[len(mark) :] for line in lines[start:end])
    return HEADER + "".join(marked)


def _lines(options: EnvoyOptions) -> list[str]:
    return as_yaml(configuration(options)).splitlines(keepends=True)


if __name__ == "__main__":
    print(shipped_file(), end="")
