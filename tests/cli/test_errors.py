"""What an operator gets wrong ends in one clear line."""

import socket

import pytest

from tests.support.models import copy_tokenizer
from tests.support.processes import free_port, run

FREE_PORTS = ("--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")


def last_words(*arguments, **options):
    done = run(*arguments, check=False, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
def test_a_busy_port(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        said = last_words("admission", "serve", *FREE_PORTS, flag, address)
    assert said.endswith(f"{address}: Address already in use. Change {flag}.")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model ./nowhere", "Cannot load the model ./nowhere: there is no such folder."),
        (
            "--policy bad.yaml",
            "limits.beam_widht: unknown key; the nearest known one is beam_width.",
        ),
        ("--policy missing.yaml", "Bad policy missing.yaml: No such file or directory."),
        ("--model .", "has no safetensors weights; a guard (--sampler none) needs none."),
        ("--tls-cert bad.yaml", "TLS needs both --tls-cert and --tls-key."),
        ("--tls-cert bad.yaml --tls-key bad.yaml", "The TLS files are not PEM"),
        ("--quota-store localhost", "Bad --quota-store"),
        ("--listen 50051", "give HOST:PORT"),
    ],
)
def test_serve_cannot_start(tmp_path, flags, expected):
    (tmp_path / "bad.yaml").write_text("limits: {beam_widht: 3}")
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 99}')
    copy_tokenizer(tmp_path)
    assert expected in last_words("admission", "serve", *FREE_PORTS, *flags.split(), cwd=tmp_path)


def test_generate_with_no_server():
    said = last_words("admission", "generate", "Hi", "--address", f"127.0.0.1:{free_port()}")
    assert "Is `admission serve` running there" in said
