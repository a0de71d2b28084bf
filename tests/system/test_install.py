"""The product as it is installed, away from this checkout."""

import re
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import Process, Service, free_port, run
from tests.support.requests import ROOT, request


def copy_of_sources(folder):
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.hub
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_runs_the_main_job_and_the_example(tmp_path, source):
    sources = copy_of_sources(tmp_path / "sources")
    scripts = new_environment(tmp_path / "environment")
    if source == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, sources)
        (target,) = tmp_path.glob("*.whl")
        carried = {"admission/proto/admission/v1/verdict.proto", "admission/v1/verdict_pb2.pyi"}
        carried |= {"admission/py.typed", "admission/envoy/meter.lua"}
        assert carried <= set(zipfile.ZipFile(target).namelist())
    else:
        for command in ("init", "add .", "-c user.name=t -c user.email=t@t commit -m all"):
            run("git", *command.split(), cwd=sources)
        target = f"git+{sources.as_uri()}"
    run(
        scripts / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", target
    )
    shutil.rmtree(sources)
    origin = run(scripts / "python", "-c", "import sampler; print(sampler)", cwd=tmp_path)
    assert str(tmp_path) in origin.stdout

    with Service("--cache-tokens", 2048, command=scripts / "admission", cwd=tmp_path) as service:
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
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.slow
def test_one_command_installs_and_runs_a_guard_without_torch(tmp_path):
    sources = copy_of_sources(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    flags = f"ARGS=--listen {address} --metrics-listen 127.0.0.1:0"
    with Process("make", "guard", f"PYTHON={sys.executable}", flags, cwd=sources) as make:
        make.wait_for_line(f"Ready on {address}")
        (service,) = make.process.children()
        service.terminate()
        assert make.process.wait(60) == 0
    assert not any(sources.glob(".venv/lib/*/site-packages/torch"))


def steps_of(target):
    """The instructions that build a target of the Dockerfile."""
    text = re.sub(r"\\\n|#.*", "", (ROOT / "deploy/Dockerfile").read_text())
    stages = {stage.split()[2]: stage for stage in text.split("FROM ")[1:]}
    lines = (stages["base"] + stages[target]).splitlines()
    return [(line.split()[0], line.split(maxsplit=1)[1]) for line in lines if line.strip()]


@pytest.mark.parametrize("target", ["guard", "full"])
@pytest.mark.slow
def test_an_images_install_steps_give_an_entry_point_that_serves(tmp_path, tiny, target):
    sources, context = copy_of_sources(tmp_path / "sources"), tmp_path / "context"
    for kept in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (context / kept).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(sources / kept, context / kept)
    scripts = new_environment(tmp_path / "venv")
    workdir, variables, last = tmp_path / "src", {}, {}
    workdir.mkdir()
    for instruction, rest in steps_of(target):
        last[instruction], words = rest, shlex.split(rest)
        if instruction == "COPY":
            run("cp", "-r", *words[:-1], workdir, cwd=context)
        elif instruction == "RUN" and words[0] == "pip":
            run(scripts / "pip", *words[1:], "--no-compile", cwd=workdir)
        elif instruction == "ENV":
            variables |= dict(word.split("=") for word in words if word.startswith("ADMISSION_"))
    assert (last["USER"], last["ENTRYPOINT"], last["CMD"]) == (
        "10001",
        '["admission"]',
        '["serve"]',
    )
    assert any(tmp_path.glob("venv/lib/*/site-packages/torch")) == (target == "full")

    command = scripts / "admission"
    with Service("--model", tiny, command=command, env=variables, cwd=tmp_path) as service:
        assert service.check(request([("user", "Hi")])).admission.cost.prompt_tokens
        if target == "full":
            assert list(service.generate(request(max_tokens=1)))[-1].HasField("usage")
    shutil.rmtree(tmp_path / "venv")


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
