"""What an EC2 instance type's name says about it, and the machine image that suits it."""

import re
from dataclasses import dataclass

from cluster.errors import WarmpodError

CANONICAL_ACCOUNT = "099720109477"
ROOT_DEVICE = "/dev/sda1"  # of every Ubuntu image

# GPUs by family, and then by size. A size that is not listed has one.
_USUAL_GPUS = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8, "metal": 8}
_TRAINING_GPUS = {"24xlarge": 8, "48xlarge": 8}
_GPUS = {
    **dict.fromkeys(["g4dn", "g5", "g6", "g6e", "gr6"], _USUAL_GPUS),
    **dict.fromkeys(["g7", "g7e"], _USUAL_GPUS | {"12xlarge": 2}),
    **dict.fromkeys(["p4d", "p4de", "p5", "p5e", "p5en", "p6-b200", "p6-b300"], _TRAINING_GPUS),
    "g5g": {"16xlarge": 2, "metal": 2},
}
_BEFORE_TURING = ["g2", "g3", "g3s", "p2", "p3", "p3dn"]
# By family, why our pinned packages cannot use its GPUs, and why the image's driver cannot.
WITHOUT_KERNELS = {
    **dict.fromkeys(_BEFORE_TURING, "its GPUs are older than Turing, and CUDA 13 has dropped those"),
    "g5g": "its GPUs are Turing, and the ARM builds of vLLM and PyTorch begin at Ampere",
}
WITHOUT_DRIVER = {
    **dict.fromkeys(_BEFORE_TURING, "its GPUs are older than Turing, which NVIDIA's open driver needs"),
    **dict.fromkeys(["g6f", "gr6f"], "it has a slice of a GPU, which needs NVIDIA's GRID driver"),
}


@dataclass(frozen=True)
class InstanceType:
    family: str
    size: str

    @classmethod
    def parse(cls, name: str) -> "InstanceType":
        found = re.fullmatch(r"([a-z][a-z0-9-]*)\.([a-z0-9-]+)", name)
        if not found:
            raise WarmpodError(f"`{name}` is not an EC2 instance type, such as g6e.2xlarge")
        if name.startswith("mac"):
            raise WarmpodError(f"{name} runs macOS, and warmpod needs Linux")
        return cls(found[1], found[2])

    @property
    def is_arm(self) -> bool:
        """A `g` after the generation stands for Graviton, and `gb` for NVIDIA's Grace with Blackwell."""
        return self.family == "a1" or bool(re.match(r"[a-z]+\d+g|.*-gb\d", self.family))

    @property
    def has_nvidia_gpu(self) -> bool:
        return self.family != "g4ad" and bool(re.match(r"(g|gr|p)\d|.*-gb\d", self.family))

    @property
    def gpus(self) -> int | None:
        """`None` for a family that is not listed here."""
        return _GPUS[self.family].get(self.size, 1) if self.family in _GPUS else None


@dataclass(frozen=True)
class MachineImage:
    """A series of images, of which the newest is wanted."""

    parameter: str  # the public one in Systems Manager that holds the newest's id in each region
    owner: str
    name_pattern: str

    @property
    def reference(self) -> str:
        """EC2 takes it in place of an id. It stays the same when an image is released, so Ray replaces no node."""
        return f"resolve:ssm:{self.parameter}"


def _ubuntu(processor: str) -> MachineImage:
    return MachineImage(
        f"/aws/service/canonical/ubuntu/server/24.04/stable/current/{processor}/hvm/ebs-gp3/ami-id",
        CANONICAL_ACCOUNT,
        f"ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{processor}-server-*",
    )


def _ubuntu_with_driver(processor: str, title: str) -> MachineImage:
    """Our pins are built for CUDA 13.0, which needs driver 580 or later. These have had one since 2025."""
    return MachineImage(
        f"/aws/service/deeplearning/ami/{processor}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id",
        "amazon",
        f"{title} Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *",
    )


# By whether the processor is ARM, and whether the NVIDIA driver is wanted.
IMAGES = {
    (False, False): _ubuntu("amd64"),
    (True, False): _ubuntu("arm64"),
    (False, True): _ubuntu_with_driver("x86_64", "Deep Learning"),
    (True, True): _ubuntu_with_driver("arm64", "Deep Learning ARM64"),
}
