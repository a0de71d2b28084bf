"""The built manifests' containers, run as local processes, so that they can't drift."""

import json
import os

import grpc
import pytest
import redis

from admission.cli import serve
from admission.v1.admission_pb2 import CheckRequest, GenerateRequest
from admission.v1.admission_pb2_grpc import AdmissionServiceStub
from tests.support.pods import LocalPod, named, pod_of, tls_secret
from tests.support.postgresql import PostgreSQL
from tests.support.processes import eventually, run
from tests.support.requests import request


@pytest.mark.hub
def test_the_cpu_overlay_generates_and_logs_only_json(build):
    with LocalPod(build("cpu"), {}) as pod, grpc.insecure_channel(pod.start_all()) as channel:
        sent = request("The capital of France is", max_tokens=1, temperature=0)
        responses = list(AdmissionServiceStub(channel).Generate(GenerateRequest(request=sent)))
        for process in pod.processes:
            lines = [json.loads(line) for line in process.log.splitlines()]
            assert lines and all({"time", "level"} <= line.keys() for line in lines)
    assert responses[-1].choices[0].text == " Paris"


def test_the_guard_overlay_checks_over_tls_and_follows_its_config_map(build):
    secret = tls_secret()
    pems = [each.encode() for each in secret.values()]
    with (
        LocalPod(build("guard", "tls"), {"admission-tls": secret}) as pod,
        grpc.secure_channel(pod.start_all(), grpc.ssl_channel_credentials(*pems)) as channel,
    ):
        check, sent = AdmissionServiceStub(channel).Check, CheckRequest(request=request(n=2))
        assert check(sent).admission.cost.prompt_tokens == 1
        (pod.root / "policy/policy.yaml").write_text("limits: {n: 1}")
        eventually(lambda: check(sent).HasField("refusal"))


def test_only_the_sidecar_has_a_gpu_and_it_has_no_port(build):
    pod = pod_of(build("gpu"))
    (sampler,), (admission,) = pod["initContainers"], pod["containers"]
    assert (sampler["restartPolicy"], sampler.get("ports")) == ("Always", None)
    assert ["nvidia.com/gpu" in each["resources"]["limits"] for each in (sampler, admission)] == [
        True,
        False,
    ]


def test_the_grace_period_covers_the_pre_stop_sleep_and_the_drain(build):
    pod = pod_of(build("gpu"))
    (admission,) = pod["containers"]
    (drain,) = (each.default for each in serve.params if each.name == "drain_seconds")
    sleep = admission["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert sleep + int(drain) < pod["terminationGracePeriodSeconds"]


def test_shared_quotas_point_at_their_own_service(build):
    objects = build("guard", "shared-quotas")
    with LocalPod(objects, {}) as pod:
        url = pod.variables(pod.spec["containers"][0])["ADMISSION_QUOTA_STORE"]
    services = [each for each in objects if each["kind"] == "Service"]
    assert url in [
        f"redis://{s['metadata']['name']}:{s['spec']['ports'][0]['port']}" for s in services
    ]


def test_persistent_quotas_outlive_their_valkey(build):
    with LocalPod(build("guard", "persistent-quotas"), {}, "admission-quotas") as pod:
        (container,), port = pod.spec["containers"], pod.ports["valkey"]
        container["args"] += ["--bind", "127.0.0.1", "--port", str(port)]
        client, first = redis.Redis(port=port), pod.start(container)
        client.hset("bucket", "level", -5)
        first.close()
        pod.start(container).wait_for_line("Ready to accept")
        assert client.hget("bucket", "level") == b"-5"


def test_the_guard_records_usage_in_the_components_postgresql(build):
    objects, password = build("guard", "postgresql"), "p@ss/word #1"
    (server,) = named(objects, "StatefulSet", "admission-postgresql")["spec"]["template"]["spec"][
        "containers"
    ]
    user = server["env"][0]["value"]
    secrets = {"admission-postgresql": {"password": password}}
    with PostgreSQL(user, password) as database:
        addresses = {"admission-postgresql:5432": f"127.0.0.1:{database.port}"}
        database.new_database(user)
        with LocalPod(objects, secrets, addresses=addresses) as pod:
            with grpc.insecure_channel(pod.start_all()) as channel:
                sent = CheckRequest(request=request(), charge_quota=True)
                assert AdmissionServiceStub(channel).Check(sent).HasField("admission")
            variables = os.environ | pod.variables(pod.spec["containers"][0])
            eventually(
                lambda: "other" in run("admission", "usage", env=variables, check=False).stdout
            )
