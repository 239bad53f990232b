"""For the rehearsal: vLLM takes this CPU for an H100, and so runs its CUDA platform, worker and Triton kernels."""

import ctypes
import mmap
import sys
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

from scripts.gpu_check import stand_ins
from scripts.gpu_check.on_import import after_import

MEMORY_BYTES = 2 << 30
MAP_NORESERVE = 0x4000
H100 = SimpleNamespace(
    name="CPU as an H100",
    major=9,
    minor=0,
    total_memory=MEMORY_BYTES,
    multi_processor_count=4,
    is_integrated=False,
    shared_memory_per_block_optin=232448,
)

stand_ins.start_copy = ctypes.memmove


def nothing(*args, **kwargs):
    pass


def always(value):
    return lambda *args, **kwargs: value


class Finished(nullcontext):
    """A stream or an event. On a CPU all work is done by the time that it has been started."""

    cuda_stream = 0
    record = wait = synchronize = wait_stream = wait_event = nothing

    def __init__(self, *args, **kwargs):
        super().__init__()
        self.device = sys.modules["torch"].device("cpu")

    def record_event(self, event=None):
        return event or Finished()

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


@after_import("vllm.env_override")
def put_cuda_tensors_on_the_cpu(_):
    import torch

    def moved(value):
        if isinstance(value, str) and value.partition(":")[0] == "cuda":
            return "cpu"
        return torch.device("cpu") if type(value) is torch.device and value.type == "cuda" else value

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function == torch.Tensor.is_cuda.__get__:
                return sys._getframe(1).f_globals["__name__"].startswith("vllm.")
            kwargs = {name: moved(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
            if isinstance(kwargs.get("device"), int):
                kwargs["device"] = "cpu"
            return function(*map(moved, args), **kwargs)

    OnCpu().__enter__()
    torch.Tensor.pin_memory = torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.is_pinned = always(True)
    torch.Tensor.record_stream = torch._C._host_emptyCache = torch._C._accelerator_setAllocatorSettings = nothing
    torch.Event = torch.Stream = torch.cuda.Event = torch.cuda.Stream = torch.cuda.stream = Finished
    torch.cuda.memory.get_allocator_backend = always("pretended")
    stream = Finished()
    replacements = {
        "set_device set_device_index set_stream synchronize empty_cache reset_peak_memory_stats": nothing,
        "set_per_process_memory_fraction": nothing,
        "current_device current_device_index memory_allocated memory_reserved max_memory_allocated": always(0),
        "current_stream default_stream": always(stream),
        "device_index": always(stream),
        "device_count": always(1),
        "memory_stats": always(defaultdict(int)),
        "get_memory_info mem_get_info": always((MEMORY_BYTES, MEMORY_BYTES)),
        "is_current_stream_capturing": always(False),
        "get_device_capability": always((H100.major, H100.minor)),
        "get_device_name": always(H100.name),
        "get_device_properties": always(H100),
    }
    for module in (torch.cuda, torch.accelerator):
        for names, replacement in replacements.items():
            # Only those that it has, so that a function that this PyTorch lacks is missed here too.
            for name in vars(module).keys() & set(names.split()):
                setattr(module, name, lambda *args, _call=replacement, **kwargs: _call())


@after_import("vllm.platforms")
def find_the_gpu(platforms):
    platforms.builtin_platform_plugins["cuda"] = always("vllm.platforms.cuda.CudaPlatform")


@after_import("vllm.platforms.cuda")
def do_without_the_driver(cuda):
    cuda.CudaPlatformBase.dispatch_key = "CPU"
    cuda.CudaPlatformBase.dist_backend = "gloo"
    cuda.CudaPlatformBase.device_count = always(1)
    cuda.CudaPlatformBase.is_arch_support_pdl = always(False)  # the interpreter runs no inline assembly


@after_import("vllm.triton_utils.importing")
def use_triton(importing):
    importing.HAS_TRITON = True


class HostMemoryDriver:
    """For vLLM's default cache, which reserves addresses and maps memory later. Linux does the latter by itself."""

    ensure_context = set_access = map = unmap = create = release = free_reserved = nothing
    granularity = always(mmap.PAGESIZE)

    def __init__(self):
        self._reserved = []

    def reserve(self, size_bytes):
        self._reserved.append(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | MAP_NORESERVE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._reserved[-1]))

    def uint8_tensor(self, address, size_bytes, device_index):
        import torch

        return torch.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype=torch.uint8)


@after_import("vllm.utils.vmm_driver")
def map_host_memory(vmm):
    vmm.get_vmm_driver = always(HostMemoryDriver())
    vmm.vmm_unavailable_reason = nothing


@after_import("vllm.utils.extensible_tensor")
def commit_a_page_at_a_time(extensible):
    extensible._MIN_GRANULARITY = mmap.PAGESIZE  # the rehearsal's whole cache is smaller than a GPU's granule


@after_import("vllm.utils.extensible_tensor")
def pass_its_check_of_the_device(extensible):
    import torch

    with torch._C.DisableTorchFunction():
        gpu = torch.device("cuda:0")
    start = extensible.ExtensibleTensor.__init__
    extensible.ExtensibleTensor.__init__ = lambda *args, device=None, **kwargs: start(*args, device=gpu, **kwargs)
    extensible.ExtensibleTensor.device = torch.device("cpu")


@after_import("triton.runtime.interpreter")
def index_with_a_new_numpy(interpreter):
    """Triton 3.6 calls `int` on an array of one element, which NumPy now refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


@after_import("triton.runtime.interpreter")
def launch_as_on_a_gpu(interpreter):
    """There a grid's function gets PyTorch's tensors, and no argument is copied to the host and back."""
    executor = interpreter.GridExecutor
    launch = interpreter.GridExecutor.__call__

    def launch_with_grid(self, *args, **kwargs):
        if callable(self.grid):
            self.grid = self.grid(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        launch(self, *args, **kwargs)

    executor.__call__ = launch_with_grid
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = nothing


@after_import("triton.runtime.autotuner")
def take_the_first_config(autotuner):
    autotuner.Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
    autotuner.Autotuner._bench = always([0, 0, 0])


@after_import("vllm.third_party.flash_linear_attention.ops.op")
def look_functions_up_late(op):
    """The interpreter replaces the language's functions only while a kernel runs."""
    for name in ("exp", "exp2", "log", "log2"):
        setattr(op, name, lambda value, name=name: getattr(op.tl, name)(value))


class LoopIndex(int):
    def to(self, dtype):
        return self


@after_import("vllm.third_party.flash_linear_attention.ops.chunk_delta_h")
def let_a_loop_index_be_cast(kernels):
    kernels.range = lambda *bounds: map(LoopIndex, range(*bounds))


@after_import("vllm.v1.kv_offload.cpu.platforms.cuda")
def offload_without_pinning(offloading):
    offloading._relax_stream_capture = offloading._host_register = offloading._host_unregister = nothing


@after_import("vllm.v1.worker.gpu.warmup")
def skip_the_warm_up(warmup):
    """It compiles kernels and measures memory on a GPU, and takes minutes under the interpreter."""
    warmup.warmup_kernels = warmup.run_kv_cache_sizing_warmup = nothing
