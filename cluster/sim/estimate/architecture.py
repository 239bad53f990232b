"""A model's layers and parameters, from its config. Norms, biases, a vision tower and draft layers are left out."""

from collections import Counter
from dataclasses import dataclass

from cluster.sim.estimate.model_config import ModelConfig

GATED_DELTA_NET_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
MLA_TYPES = ("deepseek_v2", "deepseek_v3", "kimi_k2")
# Another type may keep a cache that these fields do not tell of, so it is refused.
MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "phi3", "granite", "glm4_moe", "minimax_m2"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    *("gemma2", "gemma3_text", "gpt_oss"),
    *MLA_TYPES,
    *GATED_DELTA_NET_TYPES,
    *("nemotron_h", "granitemoehybrid"),
)
LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "*"), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "M"), "state"),
    "sliding_attention": "window",
    # In Nemotron-H, these are layers of their own.
    **dict.fromkeys(("mlp", "-"), "mlp"),
    **dict.fromkeys(("moe", "E"), "moe"),
}


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    latent_size: int  # what MLA keeps of a token in place of keys and values; 0 without MLA
    parameters: int


@dataclass(frozen=True)
class State:
    """Mamba2's and Gated DeltaNet's have one shape. The latter's groups are its key heads."""

    inner_size: int = 0
    groups: int = 1
    state_size: int = 0
    conv_kernel: int = 1


@dataclass(frozen=True)
class Architecture:
    full_layers: int
    window_layers: int
    state_layers: int
    window_tokens: int
    attention: Attention
    state: State
    embedding_parameters: int  # with the output's
    output_parameters: int
    shared_parameters: int  # in the layers, that every token uses
    expert_parameters: int
    active_share: float  # of the experts, for one token

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + self.shared_parameters + self.expert_parameters

    @property
    def active_parameters(self) -> float:
        return self.shared_parameters + self.active_share * self.expert_parameters


def architecture_of(config: ModelConfig) -> Architecture:
    if config.model_type not in MODEL_TYPES:
        raise config.error(
            f"has the model_type {config.model_type}, for which there is no estimate. Give the engine's figures as "
            f"flags, without --model. The known types are {', '.join(MODEL_TYPES)}"
        )
    layers = _layers(config)
    if not layers["full"] + layers["window"]:
        raise config.error("has no layer of attention")
    hidden_size = config.number("hidden_size")
    attention = _latent_attention(config) if config.model_type in MLA_TYPES else _attention(config)
    state = _state(config) if layers["state"] else State()
    state_parameters = hidden_size * (3 * state.inner_size + 2 * state.groups * state.state_size)
    experts = config.number("num_experts", "num_local_experts", "n_routed_experts", default=0)
    shared_parameters, expert_parameters = _feed_forward(config, layers, experts)
    shared_parameters += (layers["full"] + layers["window"]) * attention.parameters + layers["state"] * state_parameters
    output_parameters = config.number("vocab_size") * hidden_size
    return Architecture(
        full_layers=layers["full"],
        window_layers=layers["window"],
        state_layers=layers["state"],
        window_tokens=config.number("sliding_window") if layers["window"] else 0,
        attention=attention,
        state=state,
        embedding_parameters=output_parameters * (1 if config.get("tie_word_embeddings") else 2),
        output_parameters=output_parameters,
        shared_parameters=shared_parameters,
        expert_parameters=expert_parameters,
        active_share=min(config.number("num_experts_per_tok") / experts, 1) if experts else 0,
    )


def _layers(config: ModelConfig) -> Counter[str]:
    names = config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern")
    if names:
        if not (isinstance(names, list | str) and all(str(name) in LAYER_KINDS for name in names)):
            raise config.error(f"must list its layers as {', '.join(LAYER_KINDS)}")
        return Counter(LAYER_KINDS[name] for name in names)
    layers = config.layers()
    if config.model_type in GATED_DELTA_NET_TYPES:
        full = layers // config.number("full_attention_interval", default=4)
        return Counter(full=full, state=layers - full)
    if config.get("sliding_window_pattern"):
        full = layers // config.number("sliding_window_pattern")
        return Counter(full=full, window=layers - full)
    return Counter(full=layers)  # with one window for all layers too, since the pages behind it stay cached


def _attention(config: ModelConfig) -> Attention:
    hidden_size = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    kv_heads = config.number("num_key_value_heads", default=heads)
    head_size = config.number("head_dim", "attention_head_dim", default=max(hidden_size // heads, 1))
    projections = 3 if config.model_type in GATED_DELTA_NET_TYPES else 2  # queries, the output, and its gate
    parameters = hidden_size * head_size * (projections * heads + 2 * kv_heads)
    return Attention(heads, kv_heads, head_size, head_size, 0, parameters)


def _latent_attention(config: ModelConfig) -> Attention:
    hidden_size = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    rank = config.number("kv_lora_rank")
    query_rank = config.number("q_lora_rank", default=0)
    rope_size = config.number("qk_rope_head_dim")
    key_size = config.number("qk_nope_head_dim") + rope_size
    value_size = config.number("v_head_dim")
    queries = query_rank * (hidden_size + heads * key_size) if query_rank else hidden_size * heads * key_size
    keys_and_values = hidden_size * (rank + rope_size) + rank * heads * (key_size - rope_size + value_size)
    parameters = queries + keys_and_values + heads * value_size * hidden_size
    return Attention(heads, 1, key_size, value_size, rank + rope_size, parameters)


def _state(config: ModelConfig) -> State:
    heads = config.number("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
    return State(
        inner_size=heads * config.number("linear_value_head_dim", "mamba_head_dim", "mamba_d_head"),
        groups=config.number("linear_num_key_heads", "n_groups", "mamba_n_groups"),
        state_size=config.number("linear_key_head_dim", "ssm_state_size", "mamba_d_state"),
        conv_kernel=config.number("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"),
    )


def _feed_forward(config: ModelConfig, layers: Counter[str], experts: int) -> tuple[int, int]:
    """The parameters that every token uses, and those of the experts."""
    hidden_size = config.number("hidden_size")
    if config.model_type == "nemotron_h":
        matrices = 2  # it has no gate
        plain_layers = layers["mlp"]
        expert_layers = layers["moe"]
    else:
        matrices = 3
        plain_layers = config.number("first_k_dense_replace", default=0) if experts else layers.total()
        expert_layers = max(layers.total() - plain_layers, 0)
    shared = 0
    if plain_layers:
        shared += plain_layers * matrices * hidden_size * config.number("shared_intermediate_size", "intermediate_size")
    if not expert_layers:
        return shared, 0
    expert_size = config.number("moe_intermediate_size", "intermediate_size")
    shared_size = config.number(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        default=expert_size * config.number("n_shared_experts", default=0),
    )
    latent_size = config.number("moe_latent_size", default=0)
    shared += expert_layers * hidden_size * (matrices * shared_size + experts + 2 * latent_size)
    return shared, expert_layers * experts * matrices * (latent_size or hidden_size) * expert_size
