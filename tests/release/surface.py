"""All that a program can depend on by name, as sorted lines.

`python -m tests.release.surface > tests/release/VERSION/surface.txt` records a release.
"""

import importlib
import inspect
import tempfile

from admission.cli import main as admission
from sampler.cli import main as sampler
from tests.support.models import make_tiny
from tests.support.processes import Service, Valkey
from tests.support.requests import ROOT

MODULES = ["client", "v1.admission_pb2_grpc"] + [
    f"v1.{name}_pb2" for name in ("admission", "generation", "verdict")
]


def options():
    commands = {f"admission {name}": each for name, each in admission.commands.items()}
    for name, command in (commands | {"admission-sampler": sampler}).items():
        for option in command.params:
            default = option.default if isinstance(option.default, str | int) else None
            for flag in option.opts:
                yield f"flag {name} {flag} variable={option.envvar} default={default}"


def python_names():
    for module in (importlib.import_module(f"admission.{name}") for name in MODULES):
        for name, value in vars(module).items():
            own = getattr(value, "__module__", module.__name__) == module.__name__
            if own and not name.startswith(("_", "GRPC_")) and not inspect.ismodule(value):
                takes = (
                    list(inspect.signature(value).parameters) if inspect.isfunction(value) else ""
                )
                yield f"python {module.__name__}.{name}{takes}"


def series(model):
    with Valkey() as store, Service("--model", model, "--quota-store", store.url) as service:
        for sample in service.samples():
            if not sample.name.startswith("process_"):
                labels = {
                    k: "*" if k == "hash" or v == model else v for k, v in sample.labels.items()
                }
                yield f"series {sample.name} {sorted(labels.items())}"


def kustomizations():
    for file in (ROOT / "deploy/kubernetes").rglob("kustomization.yaml"):
        yield f"folder {file.parent.relative_to(ROOT)}"


def surface(model):
    return sorted({*options(), *python_names(), *series(model), *kustomizations()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("\n".join(surface(make_tiny(folder))))
