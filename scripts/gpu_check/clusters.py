"""The three clusters of the check, each a process of its own, and the sizes at which they run."""

import json
import os
import subprocess
import sys

import httpx
import msgspec

from cluster.launch.processes import die_with_parent, free_port
from cluster.launch.redis_server import find_redis, start_redis
from scripts.gpu_check.stand_ins import CACHE_BYTES_VARIABLE
from tests.support.client import Client, wait_for

HOST = "127.0.0.1"
MODEL_NAME = "tiny"
KINDS = ("plain", "draft", "offloading")
HOST_CACHES = 4  # the first pod's host memory, in device caches
STORE_CACHES = 8

# Triton's and PyTorch's kernels in place of vLLM's compiled ones.
NATIVE_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
FLAGS = [
    *("--attention-backend", "TRITON_ATTN", "--gdn-prefill-backend", "triton"),
    *("--ir-op-priority", json.dumps({op: ["native"] for op in NATIVE_OPS})),
    *("-cc.mode", "0", "-cc.custom_ops", '["none"]'),
    *("--kernel-config.enable_jit_warmup", "false"),  # most of what it would compile is never used here
    "--async-scheduling",
]
VARIABLES = {
    "VLLM_GDN_DECODE_KERNEL": "triton",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Scale(msgspec.Struct):
    layers: int
    cache_bytes: int
    long_tokens: int  # of a prompt whose restore is timed
    mixed_requests: int
    output_tokens: int  # that are compared with a cold run's
    streams: int
    stream_tokens: int
    repeats: int
    flags: list[str]


def gpu_scale(layers):
    flags = ["--max-model-len", "36000", "--max-num-seqs", "16", "--max-num-batched-tokens", "8192"]
    flags += ["-cc.cudagraph_mode", "FULL_DECODE_ONLY"]
    return Scale(layers, layers * (128 << 20), 32_000, 50, 8, streams=8, stream_tokens=1000, repeats=3, flags=flags)


def rehearsal_scale():
    """Triton's interpreter cannot compute in bfloat16, and a CPU has no graphs."""
    flags = ["--max-model-len", "320", "--max-num-seqs", "2", "--max-num-batched-tokens", "256"]
    flags += ["-cc.cudagraph_mode", "NONE", "--dtype", "float16"]
    return Scale(2, 512 << 10, 280, 8, 2, streams=1, stream_tokens=6, repeats=1, flags=flags)


class PodPlan(msgspec.Struct):
    id: str
    host_bytes: int
    store: str | None = None


class Plan(msgspec.Struct):
    model: str
    flags: list[str]
    pods: list[PodPlan]
    store_bytes: int
    port: int
    folder: str
    logs: str


class Cluster(Client):
    """A pod reads from the store whatever is there. So only the second pod has the store, and little host memory."""

    def __init__(self, kind, scale, model, folder, logs):
        self.kind = kind
        self.scale = scale
        self.first = f"{kind}-first"
        self.second = f"{kind}-second"
        self._log = logs / f"{kind}-router.log"
        folder.mkdir()
        self._cache_bytes = scale.cache_bytes * 3 // 2 if kind == "draft" else scale.cache_bytes
        self._pods = [PodPlan(self.first, HOST_CACHES * self._cache_bytes)]
        self._processes = []
        if kind != "offloading":
            self.store_url, store = start_redis(find_redis(), folder)
            self._processes.append(store)
            self._pods.append(PodPlan(self.second, self._cache_bytes // 2, self.store_url))
        flags = [*FLAGS, *self._own_flags(), *scale.flags]
        store_bytes = STORE_CACHES * scale.cache_bytes
        plan = Plan(str(model), flags, self._pods, store_bytes, free_port(), str(folder), str(logs))
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "scripts.gpu_check.serve", msgspec.json.encode(plan)],
                stdout=log,
                stderr=log,
                env=os.environ | VARIABLES | {CACHE_BYTES_VARIABLE: str(scale.cache_bytes)},
                preexec_fn=die_with_parent,
            )
        self._processes.append(self._server)
        super().__init__(f"http://{HOST}:{plan.port}", MODEL_NAME)

    def _own_flags(self):
        if self.kind == "draft":
            # A size in bytes makes the cache one allocation, so the two clusters check both of vLLM's layouts.
            speculation = {"method": "mtp", "num_speculative_tokens": 1}
            return ["--speculative-config", json.dumps(speculation), "--kv-cache-memory-bytes", str(self._cache_bytes)]
        if self.kind == "offloading":
            connector = {
                "kv_connector": "OffloadingConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"cpu_bytes_to_use": HOST_CACHES * self.scale.cache_bytes},
            }
            return ["--kv-transfer-config", json.dumps(connector)]
        return []

    def wait_until_ready(self):
        def ready():
            assert self._server.poll() is None, "\n".join(self._log.read_text().splitlines()[-5:])
            try:
                status = self.status()
            except httpx.HTTPError:
                return False
            ready_pods = sum(pod["state"] == "ready" for pod in status["pods"])
            return status["settled"] and ready_pods == len(self._pods) and status["state"] != "starting"

        wait_for(ready, timeout_s=float("inf"), pause_s=0.5)  # the stage has a limit

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()
