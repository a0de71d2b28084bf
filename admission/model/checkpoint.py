"""A model's files, in a folder or on the hub. Admission and the sampler must agree on these."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from admission.process.errors import SetupError
from admission.process.logs import adopt_loggers

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tekken.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
HUB_SECONDS = 3
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def locate(name: str, revision: str | None, files: list[str] = SMALL_FILES) -> Path:
    """The folder that holds the model's files, downloaded first if `name` is a hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise SetupError("there is no such folder")
    # Its telemetry is one more request, which would also wait for a hub that is silent.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Imported here so that a guard that reads a folder doesn't pay for an HTTP client.
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    adopt_loggers("huggingface_hub")
    silence = _hub_silence(name, revision)
    try:
        # A mirror's idea of a branch can run ahead of its files, so a file names the commit.
        config = hf_hub_download(
            name, "config.json", revision=revision, local_files_only=bool(silence)
        )
        snapshot = snapshot_download(
            name,
            revision=Path(config).parent.name,
            allow_patterns=files,
            ignore_patterns="*/*",
            local_files_only=bool(silence),
        )
        return Path(snapshot)
    except errors.GatedRepoError as error:
        raise SetupError("it is gated; accept its terms and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"it has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise SetupError("it has no config.json") from error
    except (OSError, ValueError) as error:
        cause = str(silence or error.__cause__ or error).partition("\n")[0]
        raise SetupError(
            "it is not a folder or in the local cache, and the hub did not supply it; "
            f"check the name, the network and HF_TOKEN ({cause})"
        ) from error


def _hub_silence(name: str, revision: str | None) -> Exception | None:
    """Why the hub doesn't answer. It is asked once, since a download would retry for long."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(name, "config.json", revision=revision)
        get_hf_file_metadata(url, timeout=HUB_SECONDS)
    except errors.HfHubHTTPError as error:
        return error if error.response.status_code >= 500 else None
    except Exception as error:  # The hub's versions have different HTTP libraries.
        return error
    return None


def fingerprint(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise SetupError("it has no config.json")
    digest = hashlib.sha256()
    for file in filter(Path.is_file, (folder / "config.json", folder / "tokenizer.json")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def context_of(config: dict[str, Any], asked: int | None) -> int:
    if context := asked or next(filter(None, map(config.get, CONTEXT_KEYS)), None):
        return context
    raise SetupError("config.json states no context length; set --context-tokens")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one where the model has no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path.name} is not a JSON object ({error})") from error
