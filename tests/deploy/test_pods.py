"""The built manifests' containers, run as local processes, so that they can't drift."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import trustme

from admission.v1.admission_pb2 import CheckRequest, GenerateRequest
from admission.v1.admission_pb2_grpc import AdmissionServiceStub
from tests.support.processes import Process, eventually, free_port, http_get, program, run
from tests.support.requests import request


def pod_of(objects):
    (deployment,) = (
        each
        for each in objects
        if (each["kind"], each["metadata"]["name"]) == ("Deployment", "admission")
    )
    return deployment["spec"]["template"]["spec"]


class LocalPod(ExitStack):
    """Volumes become folders, and the container's ports become free ones on loopback."""

    def __init__(self, objects, secrets):
        super().__init__()
        self.spec = pod_of(objects)
        self.data = secrets | {
            each["metadata"]["name"]: each["data"]
            for each in objects
            if each["kind"] == "ConfigMap"
        }
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (main,) = self.spec["containers"]
        self.ports = {port["name"]: free_port() for port in main["ports"]}
        for volume in self.spec["volumes"]:
            (self.root / volume["name"]).mkdir()
            source = volume.get("configMap", {}).get("name") or volume.get("secret", {}).get(
                "secretName"
            )
            for name, content in (self.data[source] if source else {}).items():
                (self.root / volume["name"] / name).write_text(content)

    def variables(self, container):
        values = {}
        for source in container["envFrom"]:
            (reference,) = source.values()
            values |= {} if reference.get("optional") else self.data[reference["name"]]
        values |= {each["name"]: each["value"] for each in container["env"]}
        # The tests' own download is used again.
        assert values.pop("HF_HOME") in [mount["mountPath"] for mount in container["volumeMounts"]]
        local = {
            mount["mountPath"] + "/": f"{self.root / mount['name']}/"
            for mount in container["volumeMounts"]
            if mount["name"] != "tmp"
        } | {
            f"0.0.0.0:{port['containerPort']}": f"127.0.0.1:{self.ports[port['name']]}"
            for port in container.get("ports", ())
        }
        for inside, outside in local.items():
            values = {name: value.replace(inside, outside) for name, value in values.items()}
        return values

    def passes(self, container, probe):
        if "exec" in probe:
            variables = [f"{name}={value}" for name, value in self.variables(container).items()]
            command, *arguments = probe["exec"]["command"]
            return not run("env", *variables, program(command), *arguments, check=False).returncode
        target = probe["httpGet"]
        return http_get(f"http://127.0.0.1:{self.ports[target['port']]}{target['path']}")[0] == 200

    def start(self, container):
        command = [*container["command"], *container.get("args", ())]
        process = self.enter_context(Process(*command, env=self.variables(container)))
        for name in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe := container.get(name):
                process.wait_for(lambda probe=probe: self.passes(container, probe))

    def start_all(self):
        for container in [*self.spec.get("initContainers", ()), *self.spec["containers"]]:
            self.start(container)
        return f"127.0.0.1:{self.ports['grpc']}"


@pytest.mark.hub
def test_the_cpu_overlay_generates(build):
    with LocalPod(build("cpu"), {}) as pod, grpc.insecure_channel(pod.start_all()) as channel:
        sent = request("The capital of France is", max_tokens=1, temperature=0)
        responses = list(AdmissionServiceStub(channel).Generate(GenerateRequest(request=sent)))
    assert responses[-1].choices[0].text == " Paris"


def test_the_guard_overlay_checks_over_tls_and_follows_its_config_map(build):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    pems = [
        each.bytes()
        for each in (authority.cert_pem, issued.private_key_pem, issued.cert_chain_pems[0])
    ]
    secret = dict(zip(["ca.crt", "tls.key", "tls.crt"], map(bytes.decode, pems), strict=True))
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
    drain = {each["name"]: each["value"] for each in admission["env"]}["ADMISSION_DRAIN_SECONDS"]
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
