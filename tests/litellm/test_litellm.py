"""The real LiteLLM, with examples/litellm.yaml, before a guard. `make test-litellm` runs it."""

import json
import os
import shutil

import openai
import pytest
from ruamel.yaml import YAML

from tests.support.gateway import OwnEnvoy
from tests.support.models import SMOL
from tests.support.processes import Process, eventually, free_port, listens, run
from tests.support.requests import ROOT
from tests.support.upstream import Upstream

TEAM, USER = "x-litellm-user_api_key_team_alias", "x-litellm-user_api_key_user_id"
TENANTS = {"search": {}, "trial": {"limits": {"requests_per_minute": 1}}, "litellm": {}}
# It stands in for LiteLLM's database, and gives what that would give for a virtual key.
AUTH = """
from litellm.proxy._types import UserAPIKeyAuth

async def auth(request, api_key):
    _, team, user = api_key.split("-")
    return UserAPIKeyAuth(api_key=api_key, team_alias=team or None, user_id=user or None)
"""


class Chatting(Upstream):
    @staticmethod
    def choice(text):
        said = {"role": "assistant", "content": text}
        return {
            "id": "1",
            "created": 1,
            "model": SMOL,
            "choices": [{"index": 0, "message": said, "delta": said}],
        }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    config = YAML().load(ROOT / "examples/litellm.yaml")
    config["general_settings"]["custom_auth"] = "teams.auth"
    shutil.copy(ROOT / "examples/litellm_identity.py", folder)
    YAML().dump(config, folder / "config.yaml")
    (folder / "teams.py").write_text(AUTH)
    headers = ("--tenant-header", TEAM, "--user-header", USER)
    key = run("admission", "keys", "add", "litellm", "--keys", "keys", *headers, cwd=folder).stdout
    flags = ("--keys", "keys", "--request-log", "log")
    with (
        Chatting(model=SMOL) as engine,
        OwnEnvoy({"engine": {"url": engine.url}, "tenants": TENANTS}, *flags, cwd=folder) as guard,
    ):
        variables = {
            "GUARD_URL": f"http://127.0.0.1:{guard.http_port}/v1",
            "GUARD_KEY": key.strip(),
            "LITELLM_MASTER_KEY": "sk-" + os.urandom(16).hex(),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        arguments = ("--config", "config.yaml", "--host", "127.0.0.1", "--port", port)
        with Process(os.environ["LITELLM"], *arguments, env=variables, cwd=folder) as litellm:
            litellm.wait_for(lambda: listens(port))
            yield f"http://127.0.0.1:{port}/v1", folder / "log"


def ask(site, key, **more):
    """The guard's line for the request, which must be its only try."""
    url, log = site

    def lines():
        # LiteLLM also asks for the list of models.
        return [each for each in log.read_text().splitlines() if "unchecked" not in each]

    before = len(lines())
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=30)
    reply = client.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": "Hi"}], **more
    )
    assert list(reply)
    (line,) = eventually(lambda: lines()[before:])
    return json.loads(line)


@pytest.mark.parametrize("stream", [False, True])
def test_its_team_and_user_become_our_tenant_and_user(site, stream):
    line = ask(site, "sk-search-ada", stream=stream)
    assert (line["tenant"], line["user"], line["output_tokens"]) == ("search", "ada", 2)


def test_a_key_without_a_team_counts_for_the_gateways_own_tenant(site):
    assert ask(site, "sk--ada")["tenant"] == "litellm"


@pytest.mark.parametrize(
    "claim",
    [
        {"extra_headers": {TEAM: "trial", "x-tenant": "trial"}},
        {
            "extra_body": {
                "provider_specific_header": {
                    "custom_llm_provider": "hosted_vllm",
                    "extra_headers": {TEAM: "trial"},
                }
            }
        },
        {"extra_body": {"headers": {TEAM: "trial"}}},
        {"extra_body": {"headers": {TEAM.upper(): "trial"}}},
        {"extra_body": {"default_headers": {TEAM.upper(): "trial"}}},
        {"extra_body": {"extra_headers": {TEAM: "trial"}}},
        {"extra_body": {"extra_headers": {TEAM.upper(): "trial"}}},
    ],
    ids=str,
)
def test_nobody_can_claim_another_team(site, claim):
    assert ask(site, "sk-search-ada", **claim)["tenant"] == "search"
    assert ask(site, "sk--ada", **claim)["tenant"] == "litellm"


def test_a_quotas_429_reaches_its_caller_and_shuts_nobody_else_out(site):
    assert ask(site, "sk-trial-bo")["ending"] == "finished"
    for _ in range(4):
        with pytest.raises(openai.RateLimitError, match="requests per minute") as caught:
            ask(site, "sk-trial-bo")
    assert int(caught.value.response.headers["llm_provider-retry-after"]) > 0
    eventually(lambda: site[1].read_text().count("requests_per_minute") == 4)
    assert ask(site, "sk-search-ada")["ending"] == "finished"


def test_a_bounds_400_reaches_its_caller(site):
    with pytest.raises(openai.BadRequestError, match="n is 1000"):
        ask(site, "sk-search-ada", n=1000)
