"""Writes the check's model: a hybrid with random weights and one draft layer. Arguments: FOLDER LAYERS DEVICE."""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from cluster.cli.tiny_model import LOG_DECAY, write_tiny_model

CONTEXT_TOKENS = 40_000
VALUE_BYTES = 2
STATE_VALUE_BYTES = 4
QWEN3_5_9B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
}
# Triton's interpreter takes milliseconds for each head and each tile.
NARROW = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def write_model(folder, layers, device):
    write_tiny_model("gdn", folder)  # for its tokenizer
    config = transformers.AutoConfig.from_pretrained(folder)
    kinds = ["full_attention" if place % 4 == 0 else "linear_attention" for place in reversed(range(layers))]
    config.update(QWEN3_5_9B if device == "cuda" else NARROW)
    config.update({"num_hidden_layers": layers, "layer_types": kinds, "mtp_num_hidden_layers": 1})
    config.update({"max_position_embeddings": CONTEXT_TOKENS, "mamba_ssm_dtype": "float32"})
    with torch.device(device):
        weights = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.fill_(LOG_DECAY)
    weights |= draft_weights(weights, config)
    config.save_pretrained(folder)
    save_file({name: weight.cpu().clone() for name, weight in weights.items()}, folder / "model.safetensors")
    state_values = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    return {
        "layers": layers,
        "width": config.hidden_size,
        "token_bytes": kinds.count("full_attention") * 2 * config.num_key_value_heads * config.head_dim * VALUE_BYTES,
        "state_bytes": kinds.count("linear_attention") * state_values * STATE_VALUE_BYTES,
    }


def draft_weights(weights, config):
    last = f"model.layers.{config.num_hidden_layers - 1}."
    draft = {name.replace(last, "mtp.layers.0."): weight for name, weight in weights.items() if name.startswith(last)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"mtp.{norm}.weight"] = weights["model.norm.weight"]
    joining = torch.randn(config.hidden_size, 2 * config.hidden_size) * config.initializer_range
    return draft | {"mtp.fc.weight": joining.bfloat16()}


if __name__ == "__main__":
    print(json.dumps(write_model(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])))
