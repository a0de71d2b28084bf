"""Ask a real vLLM again for each count in counts.jsonl. To add a case, add its line and run this.

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name agent \\
      --chat-template tests/cases/agent.jinja --enable-auto-tool-choice --tool-call-parser hermes
    python -m tests.cases.record_counts http://127.0.0.1:8000
"""

import json
import sys
import urllib.request

from tests.support.requests import ROOT, cases


def prompt_tokens(url, case):
    body, headers = json.dumps(case["body"]).encode(), {"content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url + case["path"], body, headers)) as reply:
        usage = json.load(reply)["usage"]
    # Anthropic's API reports cached tokens apart from the rest.
    keys = (
        "prompt_tokens",
        "input_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    )
    return sum(usage.get(key) or 0 for key in keys)


if __name__ == "__main__":
    recorded = [
        c | {"prompt_tokens": prompt_tokens(sys.argv[1], c)} for c in cases("counts").values()
    ]
    (ROOT / "tests/cases/counts.jsonl").write_text("".join(json.dumps(c) + "\n" for c in recorded))
