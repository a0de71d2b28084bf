"""The gateway overlay's Envoy and guard, as local processes before a mock engine."""

import itertools
import json
import os
import re
import socket
import ssl
from contextlib import ExitStack, contextmanager, suppress

import anthropic
import httpx2
import openai
import psutil
import pytest
from ruamel.yaml import YAML

from admission.accounts.keys import digest
from tests.support.models import SMOL
from tests.support.pods import LocalPod, named, pod_of, tls_secret
from tests.support.processes import (
    SCRIPTS,
    Process,
    eventually,
    http_get,
    program,
    run,
)
from tests.support.requests import ROOT
from tests.support.upstream import Upstream

ENGINE, GUARD = "vllm.default.svc.cluster.local:8000", "admission.admission.svc.cluster.local:50051"
TENANTS = {"key-1": "search", "it's&a|key\\#:": "search", "12345": "007"}
ENTRIES = [{"id": key, "sha256": digest(key), "tenant": name} for key, name in TENANTS.items()]
KEYS = {"keys.yaml": json.dumps({"keys": ENTRIES})}
POLICY = "tenants: {search: {limits: {n: 2}}, '007': {limits: {n: 3}}}"
RELEASED_KUSTOMIZATION = """
configMapGenerator:
  - {name: admission-policy, behavior: replace, files: [policy.yaml]}
  - {name: admission-gateway-settings, behavior: merge, literals: ["ENGINE=my-vllm.llm.svc:8000"]}
patches:
  - target: {kind: NetworkPolicy, name: admission-engine}
    patch: |
      - {op: replace, path: /metadata/namespace, value: llm}
      - {op: replace, path: /spec/podSelector/matchLabels, value: {app: my-vllm}}
"""


@contextmanager
def deployed(objects, tls=None, host="127.0.0.1"):
    program("envoy")
    data = named(objects, "ConfigMap", "admission-policy")["data"]
    data["policy.yaml"] = data["policy.yaml"].replace("tenants: {}", POLICY)
    secrets = {"admission-api-keys": KEYS, "admission-tls": tls}
    with ExitStack() as stack:
        engine = stack.enter_context(Upstream(model=SMOL))
        addresses = {ENGINE: f"127.0.0.1:{engine.server_port}"}
        guard = stack.enter_context(LocalPod(objects, secrets, addresses=addresses))
        addresses[GUARD] = guard.start_all().replace("127.0.0.1", host)
        envoy = stack.enter_context(LocalPod(objects, secrets, "admission-gateway", addresses))
        envoy.address = envoy.start_all()
        yield engine, guard, envoy


@pytest.fixture(scope="module")
def gateway(build, tmp_path_factory):
    record = tmp_path_factory.mktemp("record") / "requests.jsonl"
    settings = {"name": "admission-gateway-settings", "behavior": "merge"}
    objects = build("gateway", configMapGenerator=[settings | {"literals": [f"RECORD={record}"]}])
    with deployed(objects) as (engine, guard, envoy):
        envoy.record = record
        yield engine, guard, envoy


def complete(url, key, http_client=None, **fields):
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http_client
    )
    return client.completions.create(**{"model": SMOL, "prompt": "Hi"} | fields)


@pytest.mark.parametrize(("key", "n"), [("key-1", 2), ("it's&a|key\\#:", 2), ("12345", 3)])
def test_a_key_is_its_tenant_whatever_the_client_claims(gateway, key, n):
    engine, _, envoy = gateway
    url, claim = f"http://{envoy.address}", {"x-tenant": "other"}
    assert complete(url, key, n=n).choices
    assert "authorization" not in engine.received[-1].headers
    with pytest.raises(openai.BadRequestError, match=f"at most {n}") as caught:
        complete(url, key, n=n + 1, extra_headers=claim)
    assert caught.value.request_id


def test_an_unknown_key_is_refused_in_both_sdks_and_a_known_one_is_strictly_bounded(gateway):
    engine, guard, envoy = gateway
    url = f"http://{envoy.address}"
    engine.received.clear()
    with pytest.raises(openai.AuthenticationError, match="is unknown"):
        complete(url, "key-2")
    assert http_get(f"{url}/v1/models")[0] == 401
    chat = {"max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=url, api_key="key-2").messages.create(model=SMOL, **chat)
    with pytest.raises(anthropic.APIStatusError, match="model"):
        anthropic.Anthropic(base_url=url, api_key="key-1").messages.create(model="typo", **chat)
    assert not engine.received
    page = http_get(f"http://127.0.0.1:{guard.ports['metrics']}/metrics")[1]
    assert 'admission_replica_up{engine="default",' in page
    assert all(json.loads(line)["level"] for line in envoy.processes[0].log.splitlines())


def test_what_envoy_records_is_a_log_for_the_check_command(gateway):
    *_, envoy = gateway
    with pytest.raises(openai.BadRequestError):
        complete(f"http://{envoy.address}", "12345", prompt='"鯨"\n', n=999)
    eventually(lambda: "999" in envoy.record.read_text())
    (line,) = (each for each in envoy.record.read_text().splitlines() if ":999" in each)
    assert (json.loads(line)["tenant"], json.loads(json.loads(line)["body"])["prompt"]) == (
        "007",
        '"鯨"\n',
    )
    report = json.loads(run("admission", "check", "--json", envoy.record, check=False).stdout)
    assert [(each["bound"], each["largest"]) for each in report["bounds"] if each["refused"]] == [
        ("n", 999)
    ]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_tls_covers_clients_and_the_guard_and_is_renewed(build, host):
    def answers(secret):
        client = httpx2.Client(verify=ssl.create_default_context(cadata=secret["ca.crt"]))
        with suppress(openai.APIConnectionError):
            return complete(f"https://{envoy.address}", "key-1", client).choices

    old, new = tls_secret(), tls_secret()
    with deployed(build("gateway", "tls"), old, host) as (_, guard, envoy):
        assert (bool(answers(old)), answers(new)) == (True, None)
        assert http_get(f"http://{envoy.address}/v1/models")[0] == 0
        for pod, (name, pem) in itertools.product((guard, envoy), new.items()):
            (pod.root / "tls/next").write_text(pem)
            (pod.root / "tls/next").rename(pod.root / "tls" / name)
        eventually(lambda: answers(new))


@pytest.mark.parametrize("name", ["admission-engine", "admission-engines"])
def test_the_fences_let_in_the_pods_that_need_it(build, name):
    objects = build("gateway")
    envoy, guard = (
        named(objects, "Deployment", name)["spec"]["template"]["metadata"]["labels"]
        for name in ("admission-gateway", "admission")
    )
    fence = named(objects, "NetworkPolicy", name)
    ((peer, *_),) = (rule["from"] for rule in fence["spec"]["ingress"])
    (names,) = peer["podSelector"]["matchExpressions"]
    assert names["values"] == [each[names["key"]] for each in (envoy, guard)]
    assert ENGINE.split(".")[1] == fence["metadata"]["namespace"]
    (peer,) = named(objects, "NetworkPolicy", "admission")["spec"]["ingress"][0]["from"]
    namespace = named(objects, "Namespace", "admission")["metadata"]["labels"]
    assert peer["podSelector"]["matchLabels"].items() <= envoy.items()
    assert peer["namespaceSelector"]["matchLabels"].items() <= namespace.items()


def test_a_second_model_and_a_new_key_need_no_restart(gateway):
    _, guard, envoy = gateway
    url, policy = f"http://{envoy.address}", guard.root / "policy/policy.yaml"
    keys = ("--keys", guard.root / "keys")
    key = run("admission", "keys", "add", "search", *keys).stdout.strip()

    def answers():
        with suppress(openai.APIStatusError):
            return complete(url, key, model="coder").choices

    with Upstream(model="coder") as coder:
        policy.write_text(
            f'{policy.read_text()}models: {{coder: {{engine: {{url: "{coder.url}"}}}}}}'
        )
        eventually(answers)
        assert len(coder.received) == 1
        run("admission", "keys", "revoke", key, *keys)
        eventually(lambda: not answers())
        assert complete(url, "key-1", model="coder").choices


def test_a_guard_without_its_keys_lets_nobody_in(build):
    objects = build("gateway")
    (container,) = pod_of(objects)["containers"]
    container["env"] = [each for each in container["env"] if each["name"] != "ADMISSION_KEYS"]
    with deployed(objects) as (engine, _, envoy):
        with pytest.raises(openai.InternalServerError, match="could not be checked"):
            complete(f"http://{envoy.address}", "key-1")
        assert not engine.received


def test_a_kustomization_and_a_policy_of_the_last_release_still_work(build):
    own = YAML(typ="safe").load(RELEASED_KUSTOMIZATION)
    objects = build("gateway", **own)
    fence = named(objects, "NetworkPolicy", "admission-engine")
    assert fence["metadata"]["namespace"] == "llm"
    assert fence["spec"]["podSelector"] == {"matchLabels": {"app": "my-vllm"}}
    (settings,) = pod_of(objects, "admission-gateway")["containers"][0]["envFrom"]
    data = named(objects, "ConfigMap", settings["configMapRef"]["name"])["data"]
    assert data["ENGINE"].startswith("my-vllm.llm.")

    data["ENGINE"] = ENGINE
    policy = f'engine: {{metrics_url: "http://{ENGINE}/metrics"}}\n{POLICY}'
    named(objects, "ConfigMap", "admission-policy")["data"]["policy.yaml"] = policy
    with deployed(objects) as (*_, envoy):
        assert complete(f"http://{envoy.address}", "12345", n=3).choices


def test_the_manuals_example_builds(build):
    page = (ROOT / "docs/kubernetes.md").read_text()
    (example,) = re.findall(r"```yaml\n(resources: \[../overlays/gateway.*?)```", page, re.DOTALL)
    objects = build("gateway", **YAML(typ="safe").load(example))
    assert named(objects, "ConfigMap", "admission-policy")["data"] == {
        "policy.yaml": "limits: {n: 7}"
    }
    assert (
        named(objects, "NetworkPolicy", "admission-engines")["metadata"]["namespace"] == "default"
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ENGINE": "http://vllm:8000"}, "ENGINE must be HOST:PORT"),
        ({"API_KEYS": "nowhere"}, "admission keys import nowhere"),
    ],
)
def test_a_wrong_setting_stops_envoy_with_its_name(tmp_path, variables, expected):
    variables = variables | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    done = run("sh", ROOT / "deploy/envoy/start.sh", env=variables, cwd=tmp_path, check=False)
    assert (done.returncode, expected in done.stderr) == (2, True)


def test_envoys_pod_is_stopped_only_once_its_clients_have_gone():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        variables = {"LISTEN": f"0.0.0.0:{address[1]}", "SETTLE_SECONDS": "1"}
        with socket.create_connection(address), listener.accept()[0]:
            draining = Process("sh", ROOT / "deploy/envoy/drain.sh", env=variables)
            with pytest.raises(psutil.TimeoutExpired):
                draining.process.wait(2.5)
        with draining:
            assert draining.process.wait(60) == 0
