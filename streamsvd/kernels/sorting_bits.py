"""Integers in few bits: packed for scratch files, and ranked through a bitmap."""

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.parsing_words import (
    bit_length,
    count_ones,
    load_word,
    store_word,
    trailing_zeros,
)
from streamsvd.kernels.spans import Array

_U = np.uint64


def pack(numbers: Array, stride: int, ascending: bool) -> tuple[Array, Array]:
    """Pack uint64 `numbers` in blocks of `stride`, each of which can be unpacked alone.

    Returns the bytes, and where each block starts and the last ends. A block is a byte for the
    width, its first number, and then each number (if `ascending`, each step) in that many bits.
    """
    starts = np.empty(-(-len(numbers) // stride) + 1, np.int64)
    packed = np.empty(8 * len(numbers) + 9 * len(starts), np.uint8)
    _pack(numbers, stride, ascending, packed, starts)
    return packed[: starts[-1]], starts


@kernel
def _pack(numbers: Array, stride: int, ascending: bool, packed: Array, starts: Array) -> None:
    carried = ~_U(0) if ascending else _U(0)
    position = 0
    for block in range(len(starts) - 1):
        part = numbers[block * stride : (block + 1) * stride]
        union = part[0] & ~carried
        for index in range(len(part) - 1):
            union |= part[index + 1] - (part[index] & carried)
        # With up to 7 bits waiting, more than 56 would not fit in a word.
        width = bit_length(union) if bit_length(union) <= 56 else 64
        starts[block], packed[position] = position, width
        store_word(packed, position + 1, part[0])
        position += 9
        previous, word, waiting = part[0], _U(0), 0
        for index in range(len(part)):
            word |= (part[index] - (previous & carried)) << _U(waiting)
            previous, waiting = part[index], waiting + width
            store_word(packed, position, word)
            position += waiting >> 3
            word = word >> _U(waiting & 56) if width < 64 else _U(0)
            waiting &= 7
        position += waiting > 0
    starts[-1] = position


@kernel
def unpack(packed: Array, stride: int, ascending: bool, numbers: Array) -> None:
    """Fill `numbers` from blocks made by `pack`. `packed` must have 8 spare bytes at its end."""
    carried = ~_U(0) if ascending else _U(0)
    position = 0
    for start in range(0, len(numbers), stride):
        part = numbers[start : start + stride]
        width = np.int64(packed[position])
        mask = (_U(1) << _U(width)) - _U(1) if width < 64 else ~_U(0)
        number, bit = load_word(packed, position + 1), 8 * (position + 9)
        for index in range(len(part)):
            number = (number & carried) + (load_word(packed, bit >> 3) >> _U(bit & 7) & mask)
            part[index] = number
            bit += width  # type: ignore[assignment]
        position = (bit + 7) >> 3


@kernel
def mark(ids: Array, lowest: int, bitmap: Array) -> None:
    """Set the bit for each of `ids`, counting from `lowest`."""
    for index in range(len(ids)):
        offset = _U(ids[index] - lowest)
        bitmap[offset >> _U(6)] |= _U(1) << (offset & _U(63))


@kernel
def rank(ids: Array, lowest: int, bitmap: Array, before: Array) -> None:
    """Replace marked `ids` by their ranks. `before` counts the marks in earlier words."""
    for index in range(len(ids)):
        offset = _U(ids[index] - lowest)
        lower = bitmap[offset >> _U(6)] & ((_U(1) << (offset & _U(63))) - _U(1))
        ids[index] = before[offset >> _U(6)] + count_ones(lower)


@kernel
def list_marked(bitmap: Array, lowest: int, ids: Array) -> None:
    count = 0
    for index in range(len(bitmap)):
        word = bitmap[index]
        while word:
            ids[count] = lowest + 64 * index + trailing_zeros(word)
            word &= word - _U(1)
            count += 1
