"""Building requests, and judging them without a server."""

import json
from pathlib import Path
from typing import NamedTuple

from admission.bounds.findings import Findings, in_order
from admission.bounds.review import Passed, Review, Target
from admission.bounds.table import NAMES
from admission.gateway import native
from admission.model import Catalog, load_model
from admission.policy.policy import build_policy
from admission.v1.admission_pb2 import CheckRequest
from admission.v1.generation_pb2 import GenerationRequest

ROOT = Path(__file__).parents[2]


def request(*prompts, model="", **params):
    """A prompt is a string, a list of ids, or a list of (role, content) pairs."""

    def prompt(value):
        if isinstance(value, str):
            return {"text": value}
        if value and isinstance(value[0], tuple):
            return {"chat": {"messages": [{"role": r, "content": c} for r, c in value]}}
        return {"tokens": {"ids": value}}

    if "bad_token_sequences" in params:
        params["bad_token_sequences"] = [{"ids": ids} for ids in params["bad_token_sequences"]]
    return GenerationRequest(prompts=map(prompt, prompts or ["Hello"]), params=params, model=model)


def envelope(kind, sent, **fields):
    """`sent` is a native request, or an OpenAI body as a dict or bytes."""
    if isinstance(sent, GenerationRequest):
        return kind(request=sent, **fields)
    body = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
    return kind(openai={"chat" if b'"messages"' in body else "completions": body}, **fields)


class Judged(NamedTuple):
    findings: Findings
    passed: Passed | None

    @property
    def bounds(self):
        return [NAMES[violation.bound] for violation in self.violations]

    @property
    def violations(self):
        return in_order(self.findings.violations)

    @property
    def job(self):
        assert self.passed, self.violations
        return self.passed.admitted.job


def judge(sent, model, *, policy="", guard=False, room=None, to_run=False, wire=None):
    loaded = build_policy(policy.encode(), guard, lambda section: load_model(section.path))
    review = Review(loaded.tenant("").limits, Target(Catalog(model, loaded.models), guard, room))
    wire = envelope(CheckRequest, sent).SerializeToString() if wire is None else wire
    screened = review.screen(native.submission(CheckRequest, wire))
    return Judged(review.findings, screened and review.measure(screened, to_run))


def cases(name):
    lines = (ROOT / "tests/cases" / f"{name}.jsonl").read_text().splitlines()
    return {case["id"]: case for case in map(json.loads, lines)}
