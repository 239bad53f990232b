"""A stand-in for an Ascend device, so that the plugin's own Python runs here. Call `plug_in` before importing vLLM.

The vendor's libraries are mocks, and tensors that are meant for the NPU lie in host memory. No kernel runs.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

VENDOR_PACKAGES = ("torch_npu", "acl", "fla_npu", "scipy")
# Each chip's family in the plugin, and its name and number in the driver (vllm_ascend/device/hardware.py).
CHIPS = {"910b": ("A2", "Ascend910B3", 223), "310p": ("_310P", "Ascend310P3", 202)}


class _VendorModule(ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=name))
        return getattr(self, name)


class _VendorPackages(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in VENDOR_PACKAGES else None

    def create_module(self, spec):
        return _VendorModule(spec.name)

    def exec_module(self, module):
        pass


class InHostMemory(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: _on_host(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*(args if function is torch.device else map(_on_host, args)), **kwargs)


def _on_host(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "npu" else value


def plug_in(chip):
    family, name, number = CHIPS[chip]
    sys.meta_path.append(_VendorPackages())
    build = sys.modules["vllm_ascend._build_info"] = ModuleType("vllm_ascend._build_info")
    build.__device_type__ = family  # an image's plugin is built for one family
    import torch_npu

    npu = MagicMock(name="npu", NPUGraph=MagicMock, Stream=MagicMock, Event=MagicMock)
    npu.is_available.return_value = False
    npu.current_device.return_value = "cpu"
    npu.device_count.return_value = 1
    npu.get_device_name.return_value = name
    npu.get_soc_version.return_value = number
    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = torch_npu.npu = sys.modules["torch.npu"] = npu
    torch.Tensor.npu = lambda tensor, *args, **options: tensor
    torch.version.cann = None
    torch_npu.npu_format_cast = lambda tensor, *args, **options: tensor
    torch_npu.empty_with_format = lambda size, dtype, **options: torch.zeros(size, dtype=dtype)
    torch.distributed.is_hccl_available = lambda: True
    torch.accelerator.empty_cache = lambda: None
    _load_plugins()


def _load_plugins():
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins
    from vllm.triton_utils import triton
    from vllm.utils.math_utils import next_power_of_2

    triton.next_power_of_2 = next_power_of_2  # with no driver, vLLM puts a bare placeholder in Triton's place
    registry._run_in_subprocess = lambda function: function()  # another process would have no stand-in
    load_general_plugins()
