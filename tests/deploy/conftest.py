import shutil

import pytest
from ruamel.yaml import YAML

from tests.support.processes import run
from tests.support.requests import ROOT


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """The objects of an overlay with components, put together as docs/deployment.md says."""
    folder = tmp_path_factory.mktemp("kustomize")
    shutil.copytree(ROOT / "deploy", folder / "deploy")
    (mine := folder / "deploy/kubernetes/mine").mkdir()

    def built(overlay, *components, **more):
        own = {
            "resources": [f"../overlays/{overlay}"],
            "components": [f"../components/{name}" for name in components],
        }
        YAML().dump(own | more, mine / "kustomization.yaml")
        (mine / "policy.yaml").write_text("limits: {n: 7}")
        return list(YAML(typ="safe").load_all(run("kustomize", "build", mine).stdout))

    return built
