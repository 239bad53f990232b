"""How a model is run: its parallelism and its number formats, from vLLM's flags and the model's config."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, field

from cluster.config.devices import RANK_FLAGS
from cluster.config.flags import flag_names, flag_value
from cluster.errors import WarmpodError
from cluster.sim.estimate.model_config import ModelConfig
from cluster.sim.request import Size

TENSOR_PARALLEL, PIPELINE_PARALLEL, _, DATA_PARALLEL = RANK_FLAGS
READ_FLAGS = {
    *TENSOR_PARALLEL,
    *PIPELINE_PARALLEL,
    *DATA_PARALLEL,
    *("--block-size", "--gpu-memory-utilization", "--kv-cache-dtype", "--mamba-ssm-cache-dtype"),
    *("--quantization", "-q", "--revision"),
}
MEMORY_SHARE = 0.92  # vLLM's own default
PLAIN_BITS = 16
SCALED_4_BITS = 4.5  # with a scale for each few weights
VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
BITS_BY_METHOD = {"fp8": 8, "mxfp4": 4, "nvfp4": 4}
Bits = Annotated[int, Meta(ge=1, le=16)]


@dataclass(frozen=True)
class Options:
    tensor_parallel: int
    pipeline_parallel: int
    data_parallel: int
    block_tokens: int | None
    memory_share: float
    kv_bytes: int  # of one value
    ssm_bytes: int
    weight_bits: float

    @property
    def gpus(self) -> int:
        """That share one cache."""
        return self.tensor_parallel * self.pipeline_parallel


class _Weights(Struct):
    num_bits: Bits


class _Scheme(Struct):
    weights: _Weights | None = None


class _Quantization(Struct):
    quant_method: str = "modelopt"  # whose own file does not name it
    quant_algo: str | None = None
    bits: Bits | None = None
    config_groups: dict[str, _Scheme] = field(default_factory=dict)
    kv_cache_scheme: Any = None
    kv_cache_quant_algo: str | None = None


def options_of(flags: list[str], config: ModelConfig) -> Options:
    quantization = _quantization(config, flag_value(flags, "--quantization", "-q"))
    ssm_dtype = config.get("mamba_ssm_cache_dtype") or config.get("mamba_ssm_dtype")
    return Options(
        tensor_parallel=_flag(flags, TENSOR_PARALLEL, Size) or 1,
        pipeline_parallel=_flag(flags, PIPELINE_PARALLEL, Size) or 1,
        data_parallel=_flag(flags, DATA_PARALLEL, Size) or 1,
        block_tokens=_flag(flags, ("--block-size",), Size),
        memory_share=_flag(flags, ("--gpu-memory-utilization",), Annotated[float, Meta(gt=0, le=1)]) or MEMORY_SHARE,
        kv_bytes=_value_bytes(flags, "--kv-cache-dtype", "fp8" if _has_fp8_cache(quantization) else None),
        ssm_bytes=_value_bytes(flags, "--mamba-ssm-cache-dtype", ssm_dtype),
        weight_bits=_weight_bits(quantization, config) if quantization else PLAIN_BITS,
    )


def unread_flags(flags: list[str]) -> list[str]:
    return sorted(flag_names(flags) - READ_FLAGS)


def _flag(flags: list[str], spellings: tuple[str, ...], kind: Any) -> Any:
    if flag_names(flags).isdisjoint(spellings):
        return None
    try:
        return convert(flag_value(flags, *spellings), kind, strict=False)
    except ValidationError as error:
        raise WarmpodError(f"{spellings[0]}: {error}") from error


def _value_bytes(flags: list[str], flag: str, usual_dtype: object) -> int:
    dtype = flag_value(flags, flag)
    if dtype in (None, "auto"):
        dtype = str(usual_dtype or "bfloat16")
    if dtype not in VALUE_BYTES:
        raise WarmpodError(f"There is no estimate for {flag} {dtype}, only for {', '.join(VALUE_BYTES)}")
    return VALUE_BYTES[dtype]


def _quantization(config: ModelConfig, given_method: str | None) -> _Quantization | None:
    if fields := config.get("quantization_config"):
        try:
            return convert(fields, _Quantization)
        except ValidationError as error:
            raise config.error(f"has a quantization_config that is not known: {error}") from error
    return _Quantization(given_method) if given_method else None


def _has_fp8_cache(quantization: _Quantization | None) -> bool:
    """vLLM follows only ModelOpt's checkpoints in this (`resolve_kv_cache_dtype_string` in utils/torch_utils.py)."""
    if not (quantization and quantization.quant_method.startswith("modelopt")):
        return False
    return bool(quantization.kv_cache_scheme or quantization.kv_cache_quant_algo)


def _weight_bits(quantization: _Quantization, config: ModelConfig) -> float:
    """Of the narrowest format, which the largest matrices have."""
    grouped = [group.weights.num_bits for group in quantization.config_groups.values() if group.weights]
    method = (quantization.quant_algo or quantization.quant_method).lower()
    bits = quantization.bits or min(grouped, default=BITS_BY_METHOD.get(method))
    if bits is None:
        raise config.error(f"does not say how many bits its weights have with the quantization {method}")
    return SCALED_4_BITS if bits == 4 else bits
