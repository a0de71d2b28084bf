"""A real kube-apiserver judges every manifest. No pod runs."""

import json

import pytest

from tests.support.processes import Process, free_port, run
from tests.support.requests import ROOT

pytestmark = pytest.mark.slow

OVERLAYS = sorted(path.name for path in (ROOT / "deploy/kubernetes/overlays").iterdir())
# The overlays include the sampler themselves.
COMPONENTS = sorted(
    {path.name for path in (ROOT / "deploy/kubernetes/components").iterdir()} - {"sampler"}
)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    (folder / "tokens").write_text("secret,tester,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    etcd = (
        f"--data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peers} --unsafe-no-fsync"
    )
    api_server = (
        f"--etcd-servers={store} --cert-dir={folder} --secure-port={port} "
        "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
        f"--token-auth-file={folder}/tokens --service-account-key-file={folder}/key "
        f"--service-account-signing-key-file={folder}/key --service-account-issuer=tests "
        "--service-cluster-ip-range=10.0.0.0/24"
    )
    client = (
        f"--server=https://127.0.0.1:{port} --token=secret --insecure-skip-tls-verify "
        f"--kubeconfig=/dev/null --cache-dir={folder}/cache --warnings-as-errors"
    )

    def call(*arguments, **options):
        return run("kubectl", *client.split(), *arguments, **options)

    with Process("etcd", *etcd.split()), Process("kube-apiserver", *api_server.split()) as server:
        server.wait_for(lambda: call("get", "--raw=/readyz", check=False).returncode == 0)
        call("apply", "-f", ROOT / "deploy/kubernetes/base/namespace.yaml")
        yield call


def apply(kubectl, objects, **options):
    built_in = [each for each in objects if "coreos.com" not in each["apiVersion"]]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": built_in})
    return kubectl("apply", "--dry-run=server", "-f-", input=listed, **options)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_applies_as_it_is(kubectl, overlay):
    folder = ROOT / "deploy/kubernetes/overlays" / overlay
    assert "deployment.apps/admission" in kubectl("apply", "--dry-run=server", "-k", folder).stdout


@pytest.mark.parametrize("component", COMPONENTS)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_component_changes_an_overlay_and_is_accepted(kubectl, build, overlay, component):
    objects = build(overlay, component)
    assert objects != build(overlay)
    elsewhere = [each["metadata"] for each in objects if each["kind"] != "Namespace"]
    assert {each["name"] for each in elsewhere if each.get("namespace") != "admission"} <= {
        "admission-engine",
        "admission-engines",
    }
    assert "deployment.apps/admission" in apply(kubectl, objects).stdout


def test_the_namespace_would_stop_a_pod_that_is_not_restricted(kubectl, build):
    objects = build("gpu")
    (deployment,) = (each for each in objects if each["kind"] == "Deployment")
    del deployment["spec"]["template"]["spec"]["initContainers"][0]["securityContext"]
    refused = apply(kubectl, objects, check=False)
    assert refused.returncode
    assert 'violate PodSecurity "restricted' in refused.stderr


def test_the_fence_applies_in_any_namespace_and_a_whole_fleet_is_accepted(kubectl, build):
    fence = ROOT / "deploy/kubernetes/overlays/gateway/engines-fence.yaml"
    assert (
        "created" in kubectl("apply", "--dry-run=server", "-n", "kube-public", "-f", fence).stdout
    )
    accepted = apply(kubectl, build("gateway", "postgresql", "persistent-quotas", "tls")).stdout
    assert "statefulset.apps/admission-postgresql" in accepted
    assert "persistentvolumeclaim/admission-quotas" in accepted
