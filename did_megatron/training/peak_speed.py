"""The peak FLOP/s of a rank, against which MFU is measured."""

import time
from dataclasses import dataclass

import torch

from did_megatron.devices import DTYPES
from did_megatron.ops.products import product

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_RATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SLOW_SECONDS = 0.01
_IMPLAUSIBLE = 0.9  # no whole step reaches this share of a bare matrix product's speed


@dataclass
class PeakSpeed:
    """A GPU's rating, or else the best speed that this kind of rank has been seen to reach."""

    flops: float
    source: str
    timed_on: tuple[torch.device, str, str] | None = None  # the arguments of `timed_flops`, unless it is a rating

    @classmethod
    def of(cls, device: torch.device, precision: str, products: str, timed_before: float | None = None) -> "PeakSpeed":
        if device.type == "cuda" and precision == "bf16":
            for name, tflops in _RATED_TFLOPS.items():
                if name in torch.cuda.get_device_name(device):
                    return cls(tflops * 1e12, f"the rating of an {name}")
        setting = device, precision, products
        if timed_before:
            return cls(timed_before, "a matrix product timed at an earlier start", setting)
        return cls(timed_flops(*setting), "a matrix product timed just now", setting)

    def share_of(self, speed: float) -> float:
        """The MFU of a speed. An implausible MFU means that the peak was timed at a slow moment, so it is raised."""
        if self.timed_on and speed > _IMPLAUSIBLE * self.flops:
            self.flops = max(self.flops, timed_flops(*self.timed_on), speed)
        return speed / self.flops


def timed_flops(device: torch.device, precision: str, products: str) -> float:
    """The best FLOP/s of a matrix product with the run's kernel. On a CPU, larger sizes are tried while it is quick."""
    dtype = DTYPES[precision]
    best = 0.0
    for size in [8192] if device.type == "cuda" else [192, 384, 768]:
        matrix = torch.ones(size, size, device=device, dtype=dtype)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            product(matrix, matrix, None, products)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > _SLOW_SECONDS:
            break
    return best
