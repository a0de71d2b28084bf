"""The configuration as data, as text, and as the file that start.sh edits."""

import itertools
import os
import re

import pytest
from ruamel.yaml import YAML

from admission.envoy import EnvoyOptions, as_yaml, configuration, write_tls_secrets
from admission.envoy.shipped import shipped_file
from admission.process.errors import SetupError
from tests.support.pods import tls_secret
from tests.support.processes import run
from tests.support.requests import ROOT

load = YAML(typ="safe").load


def test_the_shipped_file_is_current_and_has_the_default_options():
    text = (ROOT / "deploy/envoy/ext-proc.yaml").read_text()
    assert text == shipped_file(), "run `make envoy`"
    assert load(text) == configuration(EnvoyOptions())


@pytest.mark.parametrize(
    "shape",
    [
        *(f"socket_address: {{address: 127.0.0.1, port_value: {n}}}" for n in (8080, 50051, 8000)),
        "- remove: x-vllm-priority",
        "request_timeout: 180s",
        "request_body_mode: BUFFERED",
        "failure_mode_allow: true",
        *(f"- name: envoy.filters.http.{n}\n" for n in ("ext_proc", "rbac", "lua", "ratelimit")),
    ],
)
def test_what_people_edit_is_there_once(shape):
    assert (ROOT / "deploy/envoy/ext-proc.yaml").read_text().count(shape) == 1


@pytest.mark.parametrize(
    ("keys", "tls", "record"), list(itertools.product([0, 1], [0, 1, 2], [0, 1]))
)
def test_the_script_makes_what_python_would(tmp_path, keys, tls, record):
    # In Envoy's place, this prints the file that it is given.
    (tmp_path / "envoy").write_text('#!/bin/sh\ncat "$2"\n')
    (tmp_path / "envoy").chmod(0o700)
    (tmp_path / "certificates").mkdir()
    if tls == 2:
        (tmp_path / "certificates/ca.crt").touch()
    addresses = {"listen": "[::1]:1", "guard": "localhost:2", "engine": "127.0.0.2:3"}
    variables = {name.upper(): address for name, address in addresses.items()} | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "GUARD_HAS_KEYS": "1" * keys,
        "TLS": "certificates" * bool(tls),
        "RECORD": "a&b.jsonl" * record,
        "ENGINE_CA": "c&a.pem",
    }
    made = run("sh", ROOT / "deploy/envoy/start.sh", env=variables, cwd=tmp_path).stdout
    (work,) = tmp_path.glob("tmp.*")
    options = EnvoyOptions(
        **addresses,
        guard_has_keys=bool(keys),
        tls_to_guard=tls == 2,
        tls_secrets=str(work) if tls else None,
        record=variables["RECORD"],
    )
    expected = configuration(options)
    secured = expected["static_resources"]["clusters"][3]["transport_socket"]["typed_config"]
    secured["common_tls_context"]["validation_context"] = {"trusted_ca": {"filename": "c&a.pem"}}
    assert load(made) == expected


def test_start_sh_gives_envoy_the_cas_of_the_systems_folders(tmp_path):
    (tmp_path / "envoy").write_text('#!/bin/sh\ncat "$2"\n')
    (tmp_path / "envoy").chmod(0o700)
    (tmp_path / "0123abcd.0").write_text(pem := tls_secret()["ca.crt"])
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "TMPDIR": str(tmp_path),
        "SSL_CERT_FILE": "/no/such/file",
        "SSL_CERT_DIR": f"/no/such/folder:{tmp_path}",
    }
    made = run("sh", ROOT / "deploy/envoy/start.sh", env=variables).stdout
    (bundle,) = tmp_path.glob("tmp.*/system.pem")
    assert (bundle.read_text(), f'trusted_ca: {{filename: "{bundle}"}}' in made) == (pem, True)


def test_envoy_accepts_every_option_at_once(tmp_path):
    for name, pem in tls_secret().items():
        (tmp_path / name).write_text(pem)
    write_tls_secrets([tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt")], tmp_path)
    options = EnvoyOptions(
        engine=None,
        trust_headers=True,
        tls_to_guard=True,
        demands_certificates=True,
        tls_secrets=str(tmp_path),
        record=str(tmp_path / "record"),
        admin_socket=str(tmp_path / "admin"),
    )
    text = as_yaml(configuration(options))
    assert "OK" in run("envoy", "--mode", "validate", "--config-yaml", text).stdout


@pytest.mark.parametrize(
    "value", ["007", "1e3", "true", "No", "", " a", "a: b", "#a", "é\"'\\", "a\nb", "a\n\n b\n"]
)
def test_a_string_stays_that_string(value):
    config = {"a": value, "b": [value, {"c": value}, {"d": value, "e": [[value], {}]}]}
    assert load(as_yaml(config)) == config


@pytest.mark.parametrize("address", ["vllm", "http://vllm:8000", "vllm:99999", "::1:80", ":80"])
def test_a_malformed_address_is_named(address):
    with pytest.raises(SetupError, match=re.escape(f"HOST:PORT, not {address}.")):
        configuration(EnvoyOptions(engine=address))
