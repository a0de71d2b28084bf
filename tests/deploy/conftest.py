import shutil

import pytest
from ruamel.yaml import YAML

from tests.support.processes import run
from tests.support.requests import ROOT


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """The objects of an overlay with components, put together as docs/deployment.md says."""
    folder = tmp_path_factory.mktemp("kustomize")
    shutil.copytree(ROOT / "deploy/kubernetes", folder / "shipped")

    def built(overlay, *components):
        own = {
            "namespace": "admission",
            "resources": [f"shipped/overlays/{overlay}"],
            "components": [f"shipped/components/{name}" for name in components],
        }
        YAML().dump(own, folder / "kustomization.yaml")
        return list(YAML(typ="safe").load_all(run("kustomize", "build", folder).stdout))

    return built
