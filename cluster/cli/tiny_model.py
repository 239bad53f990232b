"""Four-layer models with random weights: real engines and real caches, small enough for any CPU."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cluster.cli.tiny_vision import add_image_marks, save_processor, with_vision_tower
from cluster.errors import WarmpodError

CONTEXT_TOKENS = 16384
# A fresh Mamba layer forgets within a few tokens, so a wrong checkpoint would go unnoticed. This slows its decay.
LOG_DECAY = -6.0

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- 'Call one as <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": ' + call.function.name | tojson }}
        {{- ', "arguments": ' + call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ 'Briefly: ' }}{% endif %}
{%- endif %}
""".strip()


def write_tiny_model(
    kind: str, folder: Path, tokenizer_name: str | None = None, width: int = 256, context_tokens: int = CONTEXT_TOKENS
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name) if tokenizer_name else _byte_tokenizer()
    except (OSError, ValueError) as error:
        raise WarmpodError(f"Cannot load the tokenizer {tokenizer_name}: {error}") from error
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.model_max_length = context_tokens
    torch.manual_seed(0)
    if kind == "vision":
        add_image_marks(tokenizer)
        model = with_vision_tower(_config("gdn", tokenizer, width), tokenizer)
        save_processor(tokenizer, folder)
    else:
        model = transformers.AutoModelForCausalLM.from_config(_config(kind, tokenizer, width))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(LOG_DECAY)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _config(kind: str, tokenizer: Any, width: int) -> Any:
    common = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": tokenizer.model_max_length,
        "tie_word_embeddings": False,
        # Wider than usual, so that the best token stands clear of rounding noise and depends on the context.
        "initializer_range": 0.08,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    gated_delta_net = {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    if kind == "gdn":
        return transformers.Qwen3_5TextConfig(**gated_delta_net, **common)
    if kind == "moe":
        return transformers.Qwen3_5MoeTextConfig(
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=width // 2,
            shared_expert_intermediate_size=width // 2,
            **gated_delta_net,
            **common,
        )
    if kind == "mamba2":
        return transformers.GraniteMoeHybridConfig(
            layer_types=["mamba"] * 3 + ["attention"],
            mamba_n_heads=width // 32,
            mamba_d_head=64,
            mamba_d_state=64,
            num_local_experts=0,
            num_experts_per_tok=0,
            shared_intermediate_size=512,
            position_embedding_type="nope",
            attention_multiplier=0.125,
            **common,
        )
    if kind == "window":
        return transformers.Gemma3TextConfig(
            layer_types=["sliding_attention"] * 3 + ["full_attention"], sliding_window=256, head_dim=64, **common
        )
    return transformers.LlamaConfig(head_dim=64, **common)


def _byte_tokenizer() -> Any:
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
