"""Files and settings as people really have them."""

import json
import os
import socket

import pytest
from click.testing import CliRunner

from admission.cli import main
from admission.policy.schema import parse
from admission.process.errors import SetupError
from tests.support.models import SMOL
from tests.support.processes import run


def test_a_policy_takes_quoted_numbers_and_words_in_any_case():
    loose = b"""{profile: Default, mode: Observe, unknown_paths: REFUSE, default_max_tokens: "9",
      limits: {n: "128", temperature: "1.5"}, tenants: {a: {weight: "2", mode: Enforce}}}"""
    assert parse(loose) == parse(loose.lower().replace(b'"', b""))


@pytest.mark.parametrize("value", ["many", "nan", "1.5", ""])
def test_a_quoted_limit_must_still_be_a_number_in_range(value):
    with pytest.raises(SetupError, match=r"limits\.n: must be a (whole )?number"):
        parse(f'limits: {{n: "{value}"}}'.encode())


@pytest.mark.parametrize(
    ("flags", "policy", "idle"),
    [
        ([], "{}", {"queue_seconds"}),
        ([], "engine: {max_sequences: 4}", set()),
        (["--sampler", "embedded"], "{}", {"tools"}),
    ],
)
def test_bounds_marks_what_does_nothing_for_this_kind_of_engine(tmp_path, flags, policy, idle):
    (tmp_path / "policy.yaml").write_text(policy)
    command = ["bounds", "--json", "--policy", str(tmp_path / "policy.yaml"), *flags]
    rows = json.loads(CliRunner().invoke(main, command).stdout)
    assert {row["bound"] for row in rows if row["does_nothing"]} & {
        "n",
        "tools",
        "queue_seconds",
    } == idle


@pytest.mark.parametrize(("model", "status"), [("nobody/nothing", 2), (SMOL, 0)])
def test_a_silent_hub_is_asked_once_and_the_cache_still_serves(smol, model, status):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        variables = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0"}
        done = run("admission", "bounds", "--model", model, env=variables, check=False)
        assert (done.returncode, "timed out" in done.stderr) == (status, bool(status))
        hub.setblocking(False)
        hub.accept()[0].close()
        with pytest.raises(BlockingIOError):
            hub.accept()
