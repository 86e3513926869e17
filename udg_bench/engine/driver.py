"""Explain why torch cannot use an installed NVIDIA GPU, and how to fix that."""

import os
import re
import subprocess
import warnings
from functools import cache

import torch

_BUILDS = "pytorch.org/get-started lists the builds"


@cache
def installed_gpus() -> list[tuple[str, str]]:
    """Return the name and driver version of each GPU, from nvidia-smi."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [(name.strip(), driver.strip()) for name, _, driver in (line.rpartition(",") for line in lines) if name]


def obstacle(index: int = 0) -> str:
    """Return why torch cannot use a GPU, or an empty string if it can, if there is none, or if it is hidden."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, which do not say what to do
        if torch.cuda.is_available():
            return _lacks_kernels(index) if index < torch.cuda.device_count() else ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not installed_gpus():
        return ""
    name, driver = installed_gpus()[0]
    problem = f"This machine has a GPU ({name}, driver {driver}), but torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{problem} is built without CUDA. Install a CUDA build of torch and torchvision; {_BUILDS}."
    return (
        f"{problem} cannot start CUDA {torch.version.cuda} on it. Update the driver, or install torch and torchvision "
        f"built for the CUDA version that nvidia-smi shows or an earlier one; {_BUILDS}."
    )


def _lacks_kernels(index: int) -> str:
    """Check torch's kernels. A binary one runs on later GPUs of its generation, and PTX on all later GPUs."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    kernels = [(kind, (int(major), int(minor))) for kind, major, minor in built]
    card = torch.cuda.get_device_capability(index)
    if not kernels or any(arch <= card and (kind == "compute" or arch[0] == card[0]) for kind, arch in kernels):
        return ""
    too_old = card < min(arch for _, arch in kernels)
    return (
        f"torch {torch.__version__} has no kernels for this GPU ({torch.cuda.get_device_name(index)}, compute "
        f"capability {card[0]}.{card[1]}). Install torch and torchvision built for "
        f"{'an earlier' if too_old else 'a later'} CUDA than {torch.version.cuda}; {_BUILDS}."
    )
