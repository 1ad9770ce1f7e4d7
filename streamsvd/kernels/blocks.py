"""Blocks of a dense matrix: reading them from a file."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from streamsvd.kernels.jit import kernel

Array = NDArray[Any]

_pread = types.ExternalFunction("pread", types.intp(types.intc, *[types.int64] * 3))  # type: ignore[no-untyped-call]


def read_segments(file: int, start: int, stride: int, out: Array) -> bool:
    """Fill the rows of `out` from every `stride` bytes of a POSIX file. False if it is short."""
    size = out.shape[1] * out.itemsize
    return _read_segments(file, start, stride, out.ctypes.data, out.strides[0], len(out), size)


@kernel
def _read_segments(
    file: int, start: int, stride: int, address: int, step: int, count: int, size: int
) -> bool:
    for row in range(count):
        done = 0
        while done < size:
            target, source = address + row * step + done, start + row * stride + done
            added = _pread(np.intc(file), target, size - done, source)
            if added <= 0:
                return False
            done += added
    return True
