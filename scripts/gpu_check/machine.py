"""Prints, as JSON, what this machine has and how fast its bus is. Its one argument is the device."""

import json
import platform
import sys
import time

import torch
import triton

COPY_BYTES = 256 << 20
COPIES = 8


def bus_bytes_per_s():
    on_host = torch.empty(COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    on_device = on_host.cuda()
    started = time.perf_counter()
    for _ in range(COPIES):
        on_device.copy_(on_host, non_blocking=True)
    torch.cuda.synchronize()
    return COPIES * COPY_BYTES / (time.perf_counter() - started)


if __name__ == "__main__":
    facts = {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__}
    if sys.argv[1] == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(), "bus_gb_per_s": round(bus_bytes_per_s() / 1e9, 1)}
    print(json.dumps(facts))
