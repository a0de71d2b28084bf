"""The device, and the model's weights on it. Safetensors only, and never remote code."""

from pathlib import Path
from typing import Any

import torch
import transformers

from admission.process.errors import SetupError
from admission.process.logs import adopt_loggers

FILES = ["*.json", "model*.safetensors"]


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"--device is {name}, but only cpu and cuda are supported")
        torch.zeros(1, device=device)
        if device.index is not None and device.type == "cuda":
            # Graphs are recorded on the current device.
            torch.cuda.set_device(device)
    except (RuntimeError, AssertionError) as error:
        raise SetupError(f"--device {name} is not usable ({first_line(error)})") from error
    return device


def load_weights(folder: Path, device: torch.device, dtype: str) -> transformers.PreTrainedModel:
    if not (folder / "tokenizer.json").is_file():
        raise SetupError(f"{folder} has no tokenizer.json")
    if not any(folder.glob("*.safetensors")):
        raise SetupError(
            f"{folder} has no safetensors weights; a guard (--sampler none) needs none"
        )
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    loader: Any = transformers.AutoModelForCausalLM
    transformers.logging.set_verbosity_error()
    adopt_loggers("transformers")
    try:
        if transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False
        ).is_encoder_decoder:
            raise ValueError("it has an encoder")
        model, report = loader.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # transformers fills the gaps with random numbers.
        if report["missing_keys"]:
            raise ValueError(f"the weights lack {min(report['missing_keys'])}")
        loaded: transformers.PreTrainedModel = model.to(device).eval()
    except Exception as error:  # Each architecture fails in its own way.
        raise SetupError(
            f"it can't load {folder} as a decoder-only model ({first_line(error)})"
        ) from error
    return loaded


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
