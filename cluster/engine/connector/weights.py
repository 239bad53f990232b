"""Finds the files that vLLM loaded a model from, and knows them by content, so that a copy elsewhere is the same."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import vllm.envs

from cluster.pool.digests import file_digest

# The first pattern that matches is the one that vLLM loads (model_executor/model_loader/default_loader.py).
USUAL_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
USUAL_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "sharded_state"),
    *("runai_streamer", "runai_streamer_sharded", "bitsandbytes", "gguf"),
)
# Other formats, such as `tensorizer`, take their weights from somewhere that the model's folder does not show.
PATTERNS_BY_FORMAT = {"pt": ("*.pt",), "npcache": ("*.bin",)} | dict.fromkeys(USUAL_FORMATS, USUAL_PATTERNS)
LOADING_PATTERNS = ("*.safetensors.index.json", "*quant*.json")  # which files are loaded, and how they are quantized
MEDIA_PATTERN = "*processor_config.json"  # a block's hash has an image, but not how it was resized
PARALLEL_READS = 4


class UnknownWeights(Exception):
    pass


def model_files(model: Any, load_config: Any) -> dict[str, object]:
    load_format = load_config.load_format
    if load_format == "dummy":
        raise UnknownWeights("its weights are random")
    if load_format not in PATTERNS_BY_FORMAT:
        raise UnknownWeights(f"the load format {load_format} does not read them from the model's folder")
    folder = _folder(model.model_weights or model.model, model.revision, load_config.download_dir)
    files: dict[str, object] = {
        "weights": weights_digests(folder, PATTERNS_BY_FORMAT[load_format]),
        "loading": [_digests(sorted(folder.glob(pattern))) for pattern in LOADING_PATTERNS],
    }
    if any(folder.glob("consolidated*")):  # beside the usual files, and with each key's elements in another order
        files["format"] = load_format
    # Only the weights go to the download folder.
    if model.trust_remote_code and (code := sorted(_folder(model.model, model.revision).glob("*.py"))):
        files["code"] = _digests(code)
    if media := model.multimodal_config:
        files["media"] = _digests(sorted(_folder(model.model, model.revision).glob(MEDIA_PATTERN)))
        if media.mm_encoder_fp8_scale_path:
            files["media scales"] = file_digest(Path(media.mm_encoder_fp8_scale_path))
    return files


def adapter_files(adapter: str) -> list[str]:
    folder = _folder(adapter, None)
    return [*weights_digests(folder), file_digest(folder / "adapter_config.json")]


def weights_digests(path: Path, patterns: tuple[str, ...] = USUAL_PATTERNS) -> list[str]:
    candidates = [[path]] if path.is_file() else (sorted(path.glob(pattern)) for pattern in patterns)
    files = next(filter(None, candidates), None)
    if not files:
        raise UnknownWeights(f"{path} holds no weight files")
    return _digests(files)


def _digests(files: list[Path]) -> list[str]:
    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        return list(threads.map(file_digest, files))


def _folder(name: str, revision: str | None, download_dir: str | None = None) -> Path:
    """It asks no hub. `revision` carries the commit that vLLM resolved, which holds even if the branch has moved."""
    if (path := Path(name).expanduser()).exists():
        return path
    try:
        if vllm.envs.VLLM_USE_MODELSCOPE:  # vLLM's loader gives ModelScope no download folder
            download = importlib.import_module("modelscope.hub.snapshot_download")
            return Path(download.snapshot_download(model_id=name, revision=revision, local_files_only=True))
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, cache_dir=download_dir, local_files_only=True, ignore_patterns="*"
            )
        )
    except Exception as error:  # each release of each hub's library has errors of its own
        raise UnknownWeights(f"{name} is not on its node's disk") from error
