"""Random numbers that depend only on a seed and a position, never on blocks or workers."""

from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvd.kernels.jit import kernel


@kernel
def _mix(state: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def random_bits(seed: int, position: int) -> np.uint64:
    """64 bits of the stream `seed` (below 2**63). Neighbouring seeds are independent."""
    return _mix(_mix(np.uint64(seed)) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15))


@kernel
def random_uniform(seed: int, position: int) -> float:
    """A number strictly between 0 and 1."""
    return (float(random_bits(seed, position) >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def uniforms(seed: int, start: int, count: int) -> NDArray[np.float64]:
    """`random_uniform` at `count` positions from `start`."""
    out = np.empty(count)
    for index in range(count):
        out[index] = random_uniform(seed, start + index)
    return out


def fill_normal(seed: int, first_row: int, out: NDArray[Any]) -> None:
    """Fill `out` with rows of a standard normal matrix, drawn from 65,536 quantiles."""
    _fill_from_table(seed, first_row, _normal_quantiles(), out)


@cache
def _normal_quantiles() -> NDArray[np.float32]:
    quantile = NormalDist().inv_cdf
    lower = np.array([quantile((index + 0.5) / 65536) for index in range(32768)], np.float32)
    return np.concatenate([lower, -lower])


@kernel
def _fill_from_table(seed: int, first_row: int, table: NDArray[Any], out: NDArray[Any]) -> None:
    flat = out.reshape(-1)
    first = first_row * out.shape[1]
    bits = random_bits(seed, first >> 2)
    for index in range(len(flat)):
        position = first + index
        if position & 3 == 0:
            bits = random_bits(seed, position >> 2)
        flat[index] = table[(bits >> np.uint64(16 * (position & 3))) & np.uint64(0xFFFF)]
