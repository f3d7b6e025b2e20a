"""Choosing a device, and seeding its generator."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dingen.errors import UserError


def choose_device(name: str, key: str) -> torch.device:
    """Return the device called `name`, which was set by `key`. "auto" takes CUDA if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise UserError(f"{key} is '{name}'. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device(name)
    index, available = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= available:
        found = f"only {available}" if available else "no GPU"
        raise UserError(
            f"{key} is '{name}', but torch {torch.__version__} finds {found}. Set it to auto or cpu."
        )
    return torch.device("cuda", index)


def allow_tf32(allowed: bool) -> None:
    """Say whether a GPU may round the inputs of fp32 products and convolutions to 10 bits."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def in_tf32() -> Iterator[None]:
    """Allow that for a while."""
    allow_tf32(True)
    try:
        yield
    finally:
        allow_tf32(False)


def as_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array on `device`, to read from. On the CPU it is not copied, even if it maps a file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


def generator_of(device: torch.device) -> torch.Generator:
    """Return the generator that draws on this device by default."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators that a run draws from. Unlike `torch.manual_seed`, this suits every step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        generator_of(device).manual_seed(seed)
