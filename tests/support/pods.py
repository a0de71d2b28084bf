"""The built manifests' containers, run as local processes."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import trustme

from tests.support.processes import SCRIPTS, Process, free_port, http_get, listens, program, run


def named(objects, kind, name):
    (found,) = (o for o in objects if (o["kind"], o["metadata"]["name"]) == (kind, name))
    return found


def pod_of(objects, name="admission"):
    return named(objects, "Deployment", name)["spec"]["template"]["spec"]


def tls_secret():
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    pems = (authority.cert_pem, issued.private_key_pem, issued.cert_chain_pems[0])
    texts = (each.bytes().decode() for each in pems)
    return dict(zip(["ca.crt", "tls.key", "tls.crt"], texts, strict=True))


class LocalPod(ExitStack):
    """Volumes become folders, and the container's ports become free ones on loopback."""

    def __init__(self, objects, secrets, name="admission", addresses=None):
        """`addresses` maps those of the cluster to local ones."""
        super().__init__()
        self.spec = pod_of(objects, name)
        self.addresses = addresses or {}
        maps = {o["metadata"]["name"]: o["data"] for o in objects if o["kind"] == "ConfigMap"}
        self.data = secrets | maps
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (main,) = self.spec["containers"]
        self.ports = {port["name"]: free_port() for port in main["ports"]}
        for volume in self.spec["volumes"]:
            (self.root / volume["name"]).mkdir()
            source = volume.get("configMap") or volume.get("secret")
            files = self.data[source.get("name") or source["secretName"]] if source else {}
            for file, content in files.items():
                (self.root / volume["name"] / file).write_text(replaced(content, self.addresses))

    def localized(self, container, text):
        folders = {
            mount["mountPath"]: str(self.root / mount["name"])
            for mount in container["volumeMounts"]
            if mount["name"] != "tmp"
        }
        ports = {
            f"0.0.0.0:{port['containerPort']}": f"127.0.0.1:{self.ports[port['name']]}"
            for port in container.get("ports", ())
        }
        return replaced(text, folders | ports | self.addresses)

    def variables(self, container):
        values = {}
        for source in container.get("envFrom", ()):
            (reference,) = source.values()
            values |= {} if reference.get("optional") else self.data[reference["name"]]
        for each in container.get("env", ()):
            if "value" in each:
                values[each["name"]] = each["value"]
            elif not (entry := each["valueFrom"]["secretKeyRef"]).get("optional"):
                values[each["name"]] = self.data[entry["name"]][entry["key"]]
        # The tests' own download is used again.
        if cache := values.pop("HF_HOME", None):
            assert cache in [mount["mountPath"] for mount in container["volumeMounts"]]
        local = {name: self.localized(container, value) for name, value in values.items()}
        return local | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}

    def passes(self, container, probe):
        if "exec" in probe:
            variables = [f"{name}={value}" for name, value in self.variables(container).items()]
            command, *arguments = probe["exec"]["command"]
            return not run("env", *variables, program(command), *arguments, check=False).returncode
        if "tcpSocket" in probe:
            return listens(self.ports[probe["tcpSocket"]["port"]])
        target = probe["httpGet"]
        return http_get(f"http://127.0.0.1:{self.ports[target['port']]}{target['path']}")[0] == 200

    def start(self, container):
        words = [*container["command"], *container.get("args", ())]
        command = [self.localized(container, word) for word in words]
        process = self.enter_context(Process(*command, env=self.variables(container)))
        for name in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe := container.get(name):
                process.wait_for(lambda probe=probe: self.passes(container, probe))
        return process

    def start_all(self):
        """Returns the address of the first port."""
        containers = [*self.spec.get("initContainers", ()), *self.spec["containers"]]
        self.processes = [self.start(container) for container in containers]
        return f"127.0.0.1:{next(iter(self.ports.values()))}"


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text
