"""The real models that tests use, and tiny ones with random weights."""

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
VOCABULARY, CONTEXT, END = 49152, 8192, 2

TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": END,
    # Large enough that the output depends on the whole context.
    "initializer_range": 0.4,
}


def copy_tokenizer(folder):
    source = snapshot_download(SMOL, allow_patterns=["tokenizer*.json"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(source, name), Path(folder, name))


def make_tiny(folder, kind="llama", **changes):
    """A model folder with random weights and SmolLM2's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    copy_tokenizer(folder)
    return str(folder)
