"""The product as it is installed, away from this checkout."""

import os
import re
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import Process, Service, free_port, http_get, run
from tests.support.requests import ROOT, request
from tests.support.upstream import Upstream

# Few of the installed modules are ever imported.
UNCOMPILED = {"PIP_COMPILE": "false"}


def copy_of_sources(folder):
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.mark.slow
def test_one_command_installs_and_runs_a_guard_with_its_envoy_and_without_torch(tmp_path):
    sources = copy_of_sources(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    with Upstream() as engine:
        flags = f"ARGS=--engine {engine.url} --http-listen {address} --metrics-listen 127.0.0.1:0"
        with Process(
            "make", "guard", f"PYTHON={sys.executable}", flags, cwd=sources, env=UNCOMPILED
        ) as make:
            make.wait_for_line(f"Ready on http://{address}")
            assert http_get(f"http://{address}/v1/models")[0] == 200
            (service,) = make.process.children()
            service.terminate()
            assert make.process.wait(60) == 0
    assert not any(sources.glob(".venv/lib/*/site-packages/torch"))


class Environment:
    """One for all the ways to install, since filling it with torch takes most of the time."""

    def __init__(self, folder):
        self.folder, self.scripts = folder, folder / "venv/bin"
        run(sys.executable, "-m", "venv", folder / "venv")
        sources, self._context = copy_of_sources(folder / "all"), folder / "context"
        for kept in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
            (self._context / kept).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(sources / kept, self._context / kept)

    def pip(self, *arguments, cwd=None):
        run(self.scripts / "pip", *arguments, cwd=cwd, env=os.environ | UNCOMPILED)

    def service(self, *flags, **options):
        return Service(*flags, command=self.scripts / "admission", cwd=self.folder, **options)

    def build(self, target):
        """Follows the Dockerfile. Returns its variables, and each kind's last instruction."""
        workdir, variables, last = self.folder / target, {}, {}
        workdir.mkdir()
        self.pip("uninstall", "--yes", "llm-admission")
        for instruction, rest in steps_of(target):
            last[instruction], words = rest, shlex.split(rest)
            if instruction == "COPY" and not words[0].startswith("--from"):
                run("cp", "-r", *words[:-1], workdir, cwd=self._context)
            elif instruction == "RUN" and words[0] == "pip":
                self.pip(*words[1:], cwd=workdir)
            elif instruction == "ENV":
                variables |= dict(w.split("=") for w in words if w.startswith("ADMISSION_"))
        return variables, last


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    yield Environment(folder)
    shutil.rmtree(folder)


def steps_of(target):
    """The instructions that build a target of the Dockerfile."""
    text = re.sub(r"\\\n|#.*", "", (ROOT / "deploy/Dockerfile").read_text())
    stages = {stage.split()[2]: stage for stage in text.split("FROM ")[1:]}
    lines = (stages["base"] + stages[target]).splitlines()
    return [(line.split()[0], line.split(maxsplit=1)[1]) for line in lines if line.strip()]


# The guard's goes first, while the environment has no torch.
@pytest.mark.parametrize("target", ["guard", "full"])
@pytest.mark.slow
def test_an_images_install_steps_give_an_entry_point_that_serves(environment, tiny, target):
    variables, last = environment.build(target)
    assert (last["USER"], last["ENTRYPOINT"], last["CMD"]) == (
        "10001",
        '["admission"]',
        '["serve"]',
    )
    assert any(environment.folder.glob("venv/lib/*/site-packages/torch")) == (target == "full")
    with environment.service("--model", tiny, env=variables) as service:
        assert service.check(request([("user", "Hi")])).admission.cost.prompt_tokens
        if target == "full":
            assert list(service.generate(request(max_tokens=1)))[-1].HasField("usage")


@pytest.mark.hub
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_runs_the_main_job_and_the_example(environment, tmp_path, source):
    sources, scripts = copy_of_sources(tmp_path / "sources"), environment.scripts
    if source == "wheel":
        environment.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, sources)
        (target,) = tmp_path.glob("*.whl")
        carried = {"admission/proto/admission/v1/verdict.proto", "admission/v1/verdict_pb2.pyi"}
        carried |= {"admission/py.typed", "admission/envoy/meter.lua"}
        assert carried <= set(zipfile.ZipFile(target).namelist())
    else:
        for command in ("init", "add .", "-c user.name=t -c user.email=t@t commit -m all"):
            run("git", *command.split(), cwd=sources)
        target = f"git+{sources.as_uri()}"
    # The images have the extra for traces, which a plain install must do without.
    traces = ("opentelemetry-api", "opentelemetry-sdk", "opentelemetry-exporter-otlp")
    environment.pip("uninstall", "--yes", "llm-admission", *traces)
    environment.pip("install", "--constraint", ROOT / "constraints.txt", target)
    shutil.rmtree(sources)
    origin = run(scripts / "python", "-c", "import sampler; print(sampler)", cwd=tmp_path)
    assert str(environment.folder / "venv") in origin.stdout

    with environment.service("--cache-tokens", 2048) as service:
        flags = ("--address", service.address, "--temperature", 0)
        answer = run(scripts / "admission", "generate", "What is the capital of France?", *flags)
        assert "Paris" in answer.stdout
        example = run(scripts / "python", ROOT / "examples/gateway.py", service.address)
    assert example.stdout.splitlines() == [
        """Send on: b'{"prompt":"Hi","stop":["a"]}'""",
        "Check refused: temperature is 9, but at most 2 is allowed.",
        " Paris.",
        "Generate refused: ['BOUND_BEAM_WIDTH'] retryable: False",
    ]


def test_the_dockerfile_passes_its_linter():
    assert run("hadolint", ROOT / "deploy/Dockerfile").stdout == ""


def test_every_dependency_is_pinned_and_the_guard_lacks_only_the_samplers():
    def names(lines):
        found = (re.match(r"[\w.-]+", line) for line in lines)
        return {re.sub(r"[_.]", "-", name[0].lower()) for name in found if name}

    def listed_in(path):
        return names(Path(ROOT, path).read_text().splitlines())

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = names(project["dependencies"] + project["optional-dependencies"]["otel"])
    assert wanted <= listed_in("constraints.txt")
    # Without its version's range, a requirement would take a release that we can't use.
    lines = (ROOT / "deploy/guard-requirements.txt").read_text().splitlines()
    assert {line for line in lines if line and not line.startswith("#")} <= {
        *project["dependencies"],
        *project["optional-dependencies"]["otel"],
    }
    assert wanted ^ listed_in("deploy/guard-requirements.txt") == {
        "numpy",
        "torch",
        "transformers",
    }
