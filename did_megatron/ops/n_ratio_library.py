"""Finds the compiled N-ratio libraries, and builds the CUDA one against the user's toolkit."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock

from did_megatron.data_pipeline.files import cache_folder
from did_megatron.errors import InputError

SOURCES = Path(__file__).parent / "csrc"


def _sizes(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names.split()]


def _arrays(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_void_p) for name in names.split()]


class KernelArguments(ctypes.Structure):
    """The struct `did::Job` of csrc/n_ratio.h."""

    _fields_ = (
        *_sizes("segments band_limit"),
        *_arrays("clean clean_offsets kept kept_offsets"),
        *_arrays("left right previous hash_slots row_start entry_ends band_cells"),
        *_sizes("workers cells_per_worker"),
        *_arrays("bands suffix_rows gap token ratio"),
    )

    def point_at(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            setattr(self, name, tensor.data_ptr())


class Library:
    """A compiled N-ratio. A parallel one fills several segments at once, and needs a band for each."""

    def __init__(self, path: Path, parallel: bool) -> None:
        self.parallel = parallel
        self._handle = ctypes.CDLL(str(path))

    def run(self, stage: Literal["measure", "fill"], job: KernelArguments, device: torch.device) -> None:
        function = getattr(self._handle, f"did_n_ratio_{stage}")
        function.restype = ctypes.c_char_p
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        error = function(ctypes.byref(job), device.index or 0, ctypes.c_void_p(stream))
        if error:
            raise RuntimeError(f"the CUDA N-ratio could not start: {error.decode()}")


@functools.cache
def library_for(device: torch.device) -> Library:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return Library(build_cuda_library(f"{major}{minor}"), parallel=True)
    if device.type != "cpu":
        raise ValueError(f"n_ratio runs on cpu and cuda, not on {device.type}")
    spec = importlib.util.find_spec("did_megatron.ops._n_ratio_cpu")
    if spec is None or spec.origin is None:
        raise InputError("the C++ N-ratio is not built: run `pip install -e .` in the checkout")
    return Library(Path(spec.origin), parallel=False)


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME")
    if toolkit:
        return shutil.which("nvcc", path=Path(toolkit) / "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def build_cuda_library(architecture: str) -> Path:
    """The library for a compute capability such as "90", from the cache if this toolkit has built it before."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise InputError("the CUDA N-ratio needs nvcc: install the CUDA toolkit, or point CUDA_HOME at it")
    flags = ["-O3", "-std=c++17", "-shared", "-Xcompiler", "-fPIC", f"-arch=sm_{architecture}"]
    key = hashlib.sha256(subprocess.run([nvcc, "--version"], capture_output=True, check=True).stdout)
    key.update(repr((flags, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = cache_folder()
    library = cache / f"n_ratio-sm{architecture}-{key.hexdigest()[:16]}.so"
    if library.exists():
        return library

    cache.mkdir(parents=True, exist_ok=True)
    # The lock saves the other ranks the work. The rename keeps them safe where locks do not reach across nodes.
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(f".{os.urandom(8).hex()}.partial")
            command = [nvcc, *flags, str(SOURCES / "n_ratio.cu"), "-o", str(partial)]
            build = subprocess.run(command, capture_output=True, text=True)
            if build.returncode:
                partial.unlink(missing_ok=True)
                raise InputError(f"{nvcc} could not build the CUDA N-ratio:\n{build.stderr.strip()}")
            partial.replace(library)
    return library
