import io
import json

import pytest
from click.testing import CliRunner

from admission.cli import main
from admission.cli.request_log import read_log

GOOD, STOPS = {"prompt": "Hi"}, {"prompt": "Hi", "stop": list("abcde")}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "n": 500}
LINES = [
    GOOD,
    STOPS,
    {"path": "/v1/chat/completions", "body": CHAT},
    {"path": "/v1/completions", "body": json.dumps(STOPS), "tenant": "search"},
    {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": CHAT | {"n": 900}},
    {"path": "/v1/audio/speech", "body": {"query": "Hi"}},
]
LOG = "".join(json.dumps(line) + "\n" for line in LINES)


def check(content, *flags):
    return CliRunner().invoke(main, ["check", *map(str, flags)], input=content)


def report(content, *flags):
    return json.loads(check(content, "--json", *flags).stdout)


def test_a_log_of_every_shape_is_totalled_by_bound(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("passed_paths: [/v1/audio/speech]")
    assert report(LOG)["refused"] == 3
    totals = report(LOG, "--policy", policy)
    assert [totals[key] for key in ("requests", "admitted", "refused", "unchecked")] == [6, 3, 2, 1]
    first = totals["bounds"][0]
    assert [first[key] for key in ("bound", "refused", "limit", "largest")] == ["n", 2, 128, 900]
    assert check(LOG).stdout.splitlines()[1].split() == ["n", "2", "128", "900"]


@pytest.mark.parametrize(("body", "status"), [(GOOD, 0), (CHAT, 1)])
def test_one_body_may_span_lines_and_the_status_tells_the_verdict(body, status):
    result = check(json.dumps(body, indent=2))
    assert (result.exit_code, "Of 1:" in result.stdout) == (status, True)


def test_a_log_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "log").write_bytes(LOG.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n \r\n")
    assert report(None, tmp_path / "log") == report(LOG)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_a_log(indent):
    array = json.dumps(LINES, indent=indent)
    assert report(array.encode("utf-8-sig")) == report(LOG)
    assert report("[]")["requests"] == 0
    cut = check(array[:-9])
    assert (cut.exit_code, "JSON" in cut.stderr, "Of 1:" in cut.stdout) == (1, True, True)


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    "bad", [b'{"prompt": "cut', b'{"body":{', b"\xff\xfe", b"[1]", b"[" * 9999]
)
def test_a_bad_line_is_reported_with_its_number_and_the_rest_go_on(before, bad):
    good = json.dumps(GOOD).encode() + b"\n"
    result = check(good * before + bad + b"\n" + good * 2)
    assert f"line {before + 1}:" in result.output
    assert f"{before + 2} admitted, 1 refused" in result.stdout


def test_against_shows_only_what_a_change_newly_refuses(tmp_path):
    old, new = tmp_path / "old.yaml", tmp_path / "new.yaml"
    old.write_text("")
    new.write_text("limits: {stop_strings: 4}\ntenants: {search: {limits: {stop_strings: 8}}}")
    totals = report(LOG, "--policy", new, "--against", old)
    assert (totals["refused"], totals["newly_refused"]) == (4, 1)
    assert [(each["line"], each["bound"]) for each in totals["examples"]] == [(2, "stop_strings")]
    assert check(LOG, "--policy", old, "--against", new).exit_code == 0


def test_the_length_of_a_prompt_needs_a_model_and_the_report_says_so(tiny):
    long = json.dumps({"prompt": "word " * 9000})
    assert "named no known model" in check(long).stdout
    assert report(long, "--model", tiny)["examples"][0]["bound"] == "prompt_tokens"


def test_every_api_is_read_with_its_path_or_by_its_shape():
    bodies = {
        "/v1/responses": {"input": "Hi", "max_output_tokens": 0},
        "/v1/messages": {"messages": CHAT["messages"], "stop_sequences": [""]},
        "/v1/embeddings": {"input": [-1]},
    }
    for lines in (bodies.values(), [{"path": path, "body": body} for path, body in bodies.items()]):
        examples = report("\n".join(map(json.dumps, lines)))["examples"]
        assert [each["field"] for each in examples] == [
            "max_output_tokens",
            "stop_sequences[0]",
            "input",
        ]


def test_a_policy_that_refuses_unknown_paths_is_tried_on_them(tmp_path):
    (tmp_path / "policy.yaml").write_text("unknown_paths: refuse")
    totals = report(LOG, "--policy", tmp_path / "policy.yaml")
    assert (totals["unchecked"], totals["examples"][-1]["bound"]) == (0, "path")


def test_a_log_is_read_a_line_at_a_time():
    file = io.BytesIO(LOG.encode() * 1000)
    next(read_log(file))
    assert file.tell() < len(LOG)


def test_bounds_shows_a_tenants_limits(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("profile: vllm-0.35\ntenants: {search: {limits: {beam_width: 3}}}")

    def bounds(*flags):
        return CliRunner().invoke(main, ["bounds", "--policy", str(policy), *flags])

    limits = {
        row["bound"]: row["limit"] for row in json.loads(bounds("--tenant=search", "--json").stdout)
    }
    assert (limits["beam_width"], limits["stop_strings"]) == (3, 4)
    assert ["beam_width", "10", "beams"] in [
        line.split()[:3] for line in bounds().stdout.splitlines()
    ]
    assert "no tenant serch" in bounds("--tenant=serch").stderr


def test_it_says_that_it_cannot_judge_quotas(tmp_path):
    (tmp_path / "old").write_text("{}")
    (tmp_path / "new").write_text("tenants: {a: {user_limits: {tokens_per_minute: 1}}}")
    flags = ("--policy", tmp_path / "new", "--against", tmp_path / "old")
    assert "Not judged: tokens_per_minute." in check(LOG, *flags).stdout
    assert report(LOG, *flags)["not_judged"] == ["tokens_per_minute"]
    assert "Not judged" not in check(LOG).stdout
