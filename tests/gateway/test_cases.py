"""Requests that broke public servers, and requests that real clients send."""

import pytest

from tests.support.requests import cases, judge

VERDICTS, CLIENTS, COUNTS = cases("verdicts"), cases("clients"), cases("counts")


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(smol, name):
    case = VERDICTS[name]
    judged = judge(case.get("body") or case["raw_body"].encode(), smol)
    if case["expect"] == "admit":
        assert judged.violations == []
    else:
        assert judged.violations[0].field.partition("[")[0] == case["field"]


@pytest.mark.parametrize("known_model", [False, True])
@pytest.mark.parametrize("name", CLIENTS)
def test_a_guard_leaves_a_real_clients_body_alone(smol, name, known_model):
    body = CLIENTS[name]["body"] | ({"model": smol.name} if known_model else {})
    judged = judge(body, smol, guard=True, path=CLIENTS[name]["path"])
    assert judged.violations == []
    assert judged.passed.adjusted is None


def test_admitted_cases_mean_what_their_senders_meant(smol):
    def job(name):
        return judge(VERDICTS[name]["body"], smol).job

    def prompt_of(*messages):
        body = {"messages": [{"role": role, "content": content} for role, content in messages]}
        return judge(body, smol).job.prompts

    assert (
        job("temperature-tiny").temperature
        == job("temperature-zero-lost-in-proto").temperature
        == 0
    )
    assert job("stop-plain-string").stop == ["END"]
    assert job("max-completion-tokens").max_tokens == 5
    assert job("logit-bias-string-keys").logit_bias == {198: -100, 49151: 1.5, 0: -5}
    assert job("content-text-parts").prompts == prompt_of(
        ("user", "My boat is green.\nWhat colour is my boat?")
    )
    assert job("developer-role").prompts == prompt_of(
        ("system", "Reply in one word."), ("user", "Name one river.")
    )
    whole = job("max-tokens-whole-context")
    assert whole.max_tokens + len(whole.prompts[0].ids) == smol.context_tokens


@pytest.mark.parametrize("name", COUNTS)
def test_a_prompt_is_counted_as_vllm_counted_it(agent, name):
    cost = judge(COUNTS[name]["body"], agent, guard=True, path=COUNTS[name]["path"]).passed.cost
    assert (cost.prompt_tokens, cost.estimated) == (COUNTS[name]["prompt_tokens"], False)
