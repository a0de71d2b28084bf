"""Reading a model's small files."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from admission.model import load_model
from admission.process.errors import SetupError
from tests.support.models import SMOL, copy_tokenizer
from tests.support.processes import run


def folder_with(path, **config):
    copy_tokenizer(path)
    (path / "config.json").write_text(json.dumps(config))
    return str(path)


def test_facts(smol):
    assert (smol.vocabulary, smol.context_tokens, smol.end_token_ids) == (49152, 8192, (2,))


def test_a_multimodal_folder_without_weights(tmp_path):
    name = folder_with(tmp_path, text_config={"vocab_size": 50000, "max_position_embeddings": 99})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% generation %}{{ messages[0] | tojson }}{% endgeneration %}"
    )
    model = load_model(name)
    assert (model.vocabulary, model.context_tokens, model.end_token_ids) == (50000, 99, (2, 7))
    assert model.template.render([{"content": "<é>"}]) == '<|im_start|>{"content": "<é>"}'


def test_the_end_ids_are_those_of_all_three_files(tmp_path):
    name = folder_with(tmp_path, max_position_embeddings=9, eos_token_id=5)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 5]}')
    assert load_model(name).end_token_ids == (5, 7, 2)


def test_a_context_that_the_config_lacks_can_be_given(tmp_path):
    with pytest.raises(SetupError, match="set --context-tokens"):
        load_model(folder_with(tmp_path))
    assert load_model(str(tmp_path), context_tokens=500).context_tokens == 500


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"has no config\.json"):
        load_model(str(tmp_path))


@pytest.mark.usefixtures("smol")
def test_a_cached_model_loads_offline():
    done = run("admission", "bounds", "--model", SMOL, env={"HF_HUB_OFFLINE": "1"})
    assert "8191" in done.stdout


def test_a_gated_model_gets_the_hubs_usual_token(tmp_path):
    tokens = []

    class GatedHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": "hf_x",
            "HF_HOME": str(tmp_path),
        }
        done = run("admission", "bounds", "--model", "team/gated", env=env, check=False)
        hub.shutdown()
    assert "Bearer hf_x" in tokens
    assert "gated; accept its terms" in done.stderr
