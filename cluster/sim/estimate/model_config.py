"""A model's config.json, from a folder or from the hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from cluster.errors import WarmpodError

MAX_NUMBER = 1 << 24
MAX_LAYERS = 4096
# What published configs leave to transformers' classes.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},  # vLLM's own (model_executor/models/config.py)
}


class ModelConfig:
    """That of the language model, for a model with a vision tower."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name = name
        text = fields.get("text_config")
        fields = fields | text if isinstance(text, dict) else fields
        self.model_type = str(fields.get("model_type"))
        self._fields = DEFAULTS.get(self.model_type, {}) | fields

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of these fields that is set and not 0."""
        name = next((name for name in names if self.get(name)), None)
        if name is None and default is None:
            raise self.error(f"has no {names[0]}")
        value = self.get(name) if name else default
        if not isinstance(value, int) or (name and not 0 < value <= MAX_NUMBER):
            raise self.error(f"must have a whole number from 1 to {MAX_NUMBER:,} as its {name}")
        return value

    def layers(self) -> int:
        layers = self.number("num_hidden_layers")
        if layers > MAX_LAYERS:
            raise self.error(f"has over {MAX_LAYERS} layers")
        return layers

    def error(self, fault: str) -> WarmpodError:
        return WarmpodError(f"The config of {self.name} {fault}")


def load_model_config(model: str, revision: str | None = None) -> ModelConfig:
    """`model` is a name on the hub, a folder, or the file itself."""
    path = Path(model)
    fields = _read(path) if path.is_file() else _read_beside(model, "config.json", revision)
    if fields is None:
        raise WarmpodError(f"Cannot find the config.json of {model}. Give a folder that has it, or a name on the hub")
    if "quantization_config" not in fields and not path.is_file():
        # ModelOpt's older checkpoints have a file for it, which vLLM reads too (transformers_utils/config.py).
        own_file = _read_beside(model, "hf_quant_config.json", revision) or {}
        fields["quantization_config"] = own_file.get("quantization")
    return ModelConfig(model, fields)


def _read_beside(model: str, name: str, revision: str | None) -> dict[str, Any] | None:
    if Path(model).is_dir():
        file = Path(model, name)
        return _read(file) if file.exists() else None
    try:
        return _read(Path(hf_hub_download(model, name, revision=revision)))
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise WarmpodError(f"{model} is no folder, and the hub does not give its {name}: {error}") from error


def _read(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise WarmpodError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(fields, dict):
        raise WarmpodError(f"{file} is not a JSON object")
    return fields
