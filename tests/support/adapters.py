import json
from pathlib import Path

import torch
from safetensors.torch import save_file

RANK = 8


def write_adapter(folder, model, seed):
    """A LoRA adapter with random weights, strong enough to change a tiny model's answers."""
    config, generator = json.loads(Path(model, "config.json").read_text()), torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(config["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.mlp.down_proj"
        weights[f"{name}.lora_A.weight"] = 0.3 * torch.randn(RANK, config["intermediate_size"], generator=generator)
        weights[f"{name}.lora_B.weight"] = 0.3 * torch.randn(config["hidden_size"], RANK, generator=generator)
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(weights, folder / "new")
    (folder / "new").rename(folder / "adapter_model.safetensors")
