"""The configs of published models."""

import json
from pathlib import Path

GATED_DELTA_NET = "Qwen3.5-27B"
GATED_DELTA_NET_MOE = "Qwen3.5-35B-A3B"
MAMBA2 = "Nemotron-H-56B-Base-8K"
WINDOW = "gpt-oss-20b"
MLA = "DeepSeek-V3"
DENSE = "Meta-Llama-3.1-8B"


def model_folder(parent, name, **changes):
    """A folder with only the config. A change to None removes the field."""
    config = json.loads((Path(__file__).with_name("model_configs") / f"{name}.json").read_text()) | changes
    folder = parent / name
    folder.mkdir(exist_ok=True)
    kept = {field: value for field, value in config.items() if not (field in changes and value is None)}
    (folder / "config.json").write_text(json.dumps(kept))
    return str(folder)
