"""What admission knows of a model: its numbers, tokenizer and chat template. Never its weights."""

from admission.model.catalog import Catalog
from admission.model.model import Model, load_model

__all__ = ["Catalog", "Model", "load_model"]
