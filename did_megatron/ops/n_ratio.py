"""The training target of DID: how many of each token were deleted into each gap, averaged over all alignments."""

import torch
from torch import Tensor

from did_megatron.ops.n_ratio_library import KernelArguments, library_for

# No segment of up to 46,000 tokens can reach this, and ordinary text needs about one cell a token.
MAX_BAND_CELLS = 2**29
# A GPU works on as many segments at once as fit in this, or on one.
PARALLEL_BAND_CELLS = 2**24


def n_ratio(clean: Tensor, clean_offsets: Tensor, kept: Tensor, kept_offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The exact N-ratio of a packed batch, as sparse `(gap, token, ratio)` entries.

    `clean` and `kept` hold segments end to end, and their offsets run from 0 to the total. Each segment's first
    token is pinned: it matches only itself. `gap` indexes `kept` and means the place after that token. Entries
    come in order of gap, as `Targets` needs them, on the tokens' device. `ratio` is float32, so a tiny one may be 0.

    Raises ValueError if a kept segment is not a subsequence of its clean one.
    """
    arrays = _checked_arrays(clean=clean, clean_offsets=clean_offsets, kept=kept, kept_offsets=kept_offsets)
    device = clean.device
    segments = len(clean_offsets) - 1
    library = library_for(device)

    def empty(size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    if segments == 0:
        return empty(0, torch.int64), empty(0, torch.int64), empty(0, torch.float32)

    job = KernelArguments(segments=segments, band_limit=MAX_BAND_CELLS)
    arrays |= {
        "left": empty(len(kept), torch.int32),
        "right": empty(len(kept), torch.int32),
        "previous": empty(len(clean), torch.int32),
        "hash_slots": empty(2 * len(clean), torch.int32),
        "row_start": empty(len(kept), torch.int64),
        "entry_ends": empty(len(kept), torch.int64),
        "band_cells": empty(segments, torch.int64),
    }
    job.point_at(arrays)
    library.run("measure", job, device)
    arrays["entry_ends"].cumsum_(0)
    sizes = torch.cat([arrays["band_cells"], arrays["entry_ends"][-1:]]).cpu()
    entries = int(sizes[-1])
    largest_band = _largest_band(sizes[:-1])

    job.cells_per_worker = largest_band
    job.workers = min(segments, max(1, PARALLEL_BAND_CELLS // largest_band)) if library.parallel else 1
    arrays |= {  # a count takes two 8-byte words
        "bands": empty(2 * job.workers * largest_band, torch.int64),
        "suffix_rows": empty(2 * 2 * len(clean), torch.int64),
        "gap": empty(entries, torch.int64),
        "token": empty(entries, torch.int64),
        "ratio": empty(entries, torch.float32),
    }
    job.point_at(arrays)
    library.run("fill", job, device)
    return arrays["gap"], arrays["token"], arrays["ratio"]


def _checked_arrays(**arrays: Tensor) -> dict[str, Tensor]:
    """The inputs as the kernels read them. The kernels trust the offsets, so they are checked in full here."""
    for name, array in arrays.items():
        if not isinstance(array, Tensor) or array.is_floating_point() or array.is_complex() or array.dim() != 1:
            raise ValueError(f"{name} must be a 1-D integer tensor")
    device = arrays["clean"].device
    if arrays["kept"].device != device:
        raise ValueError(f"clean is on {device} but kept is on {arrays['kept'].device}")
    if len(arrays["clean_offsets"]) != len(arrays["kept_offsets"]):
        raise ValueError("clean_offsets and kept_offsets must describe the same number of segments")
    for name in ("clean", "kept"):
        offsets = arrays[f"{name}_offsets"].to("cpu", torch.int64).numpy()
        total = len(arrays[name])
        if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != total:
            raise ValueError(f"{name}_offsets must run from 0 to the length of {name}, {total}")
        if (offsets[1:] <= offsets[:-1]).any():
            raise ValueError(f"{name}_offsets must increase: every segment holds at least its pinned token")
        if (offsets[1:] - offsets[:-1] > MAX_BAND_CELLS).any():
            raise ValueError(f"a segment of {name} is longer than the limit of {MAX_BAND_CELLS:,} tokens")
    return {name: array.to(device, torch.int64).contiguous() for name, array in arrays.items()}


def _largest_band(band_cells: Tensor) -> int:
    if band_cells.min() < 0:
        raise ValueError(
            f"segment {int(band_cells.argmin())}: kept is not a subsequence of clean with the same first token"
        )
    largest = int(band_cells.max())
    if largest > MAX_BAND_CELLS:
        raise ValueError(
            f"segment {int(band_cells.argmax())} is too repetitive for its length: its alignments span {largest:,} "
            f"table cells, and the limit is {MAX_BAND_CELLS:,}"
        )
    return largest
