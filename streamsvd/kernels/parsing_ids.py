"""A hash table that numbers byte strings in the order in which they are first seen.

It fetches ahead, and so is several times as fast as Arrow's once it has outgrown the cache.
"""

import secrets
from typing import Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.parsing_words import load_word, store_word
from streamsvd.kernels.spans import Array
from streamsvd.kernels.vectors import prefetch

_U = np.uint64
_AHEAD, _BATCH = 16, 1 << 14


class IdTable:
    """String ``i`` of the `count` seen is ``text[offsets[i]:offsets[i + 1]]``.

    While it grows, the table takes up to 96 bytes an id and three times their text, which must
    stay under 4 GiB.
    """

    def __init__(self) -> None:
        self._seed = secrets.randbits(63)  # so that no file can be made to collide
        self._clear()

    def drain(self) -> tuple[Array, Array]:
        """Return the offsets and the text of the strings seen, and forget them."""
        strings = self.offsets[: self.count + 1], self.text[: self.text_bytes]
        self._clear()
        return strings

    def _clear(self) -> None:
        self.count = 0
        self.offsets, self.text = np.zeros(1, np.int64), np.zeros(0, np.uint8)
        # A slot holds 32 bits of the hash and the number plus one, then the start and length.
        self._slots = np.zeros((1, 2), np.uint64)

    @property
    def text_bytes(self) -> int:
        return int(self.offsets[self.count])

    def number(self, offsets: Array, text: Array) -> Array:
        """The number of each string, adding those that are new."""
        padded = np.concatenate([text, np.zeros(8, np.uint8)])
        numbers = np.empty(len(offsets) - 1, np.int64)
        for start in range(0, len(numbers), _BATCH):
            batch = offsets[start : start + _BATCH + 1]
            self._make_room(self.count + len(batch), self.text_bytes + int(batch[-1] - batch[0]))
            hashes = numbers[start : start + _BATCH]
            _hash(batch, padded, self._seed, hashes)
            self.count = _number(
                batch, padded, hashes, self._slots, self.offsets, self.text, self.count
            )
        return numbers

    def _make_room(self, count: int, text_bytes: int) -> None:
        if 3 * count > 2 * len(self._slots):
            larger = np.zeros((1 << (3 * count // 2).bit_length(), 2), np.uint64)
            _move_slots(self._slots, larger)
            self._slots = larger
        self.offsets, self.text = _grown(self.offsets, count), _grown(self.text, text_bytes + 8)


def _grown(array: Array, size: int) -> Array:
    if size <= len(array):
        return array
    larger = np.empty(max(size, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger


@kernel(forceinline=True)
def _word(text: Array, start: int, remaining: int) -> Any:
    """The eight bytes from `start`, or the `remaining` if those are fewer."""
    return load_word(text, start) << _U(64 - 8 * min(remaining, 8))


@kernel(_nrt=False)
def _hash(offsets: Array, text: Array, seed: int, hashes: Array) -> None:
    for index in range(len(hashes)):
        start, stop = offsets[index], offsets[index + 1]
        state = _U(seed) * _U(2 * (stop - start) + 1)
        for position in range(start, stop, 8):
            state = (state ^ _word(text, position, stop - position)) * _U(0x9E3779B97F4A7C15)
            state = (state ^ state >> _U(32)) * _U(0xD6E8FEB86659FD93)
            state ^= state >> _U(32)
        hashes[index] = state >> _U(32)


@kernel(_nrt=False)
def _number(
    offsets: Array, text: Array, hashes: Array, slots: Array, ends: Array, kept: Array, count: int
) -> int:
    """Replace `hashes` by numbers, and return the new count."""
    mask, last = len(slots) - 1, len(hashes) - 1
    for index in range(len(hashes)):
        prefetch(slots, 2 * (hashes[_U(min(index + 2 * _AHEAD, last))] & mask))
        likely = slots[_U(hashes[_U(min(index + _AHEAD, last))] & mask), 1]
        prefetch(kept, np.int64(likely >> _U(32)))
        start, length = offsets[index], offsets[index + 1] - offsets[index]
        slot = hashes[index] & mask
        while slots[_U(slot), 0]:
            tag, place = slots[_U(slot), 0], slots[_U(slot), 1]
            if tag >> _U(32) == _U(hashes[index]) and place & _U(0xFFFFFFFF) == _U(length):
                other, difference = np.int64(place >> _U(32)), _U(0)
                for step in range(0, length, 8):
                    mine = _word(text, start + step, length - step)
                    difference |= mine ^ _word(kept, other + step, length - step)  # type: ignore[arg-type]
                if not difference:
                    break
            slot = (slot + 1) & mask
        else:
            used = ends[count]
            for step in range(0, length, 8):
                store_word(kept, used + step, load_word(text, start + step))
            count += 1
            ends[count] = used + length
            slots[_U(slot), 0] = _U(hashes[index]) << _U(32) | _U(count)
            slots[_U(slot), 1] = _U(used) << _U(32) | _U(length)
        hashes[index] = np.int64(slots[_U(slot), 0] & _U(0xFFFFFFFF)) - 1
    return count


@kernel
def _move_slots(slots: Array, larger: Array) -> None:
    mask = len(larger) - 1
    for index in range(len(slots)):
        if slots[index, 0]:
            slot = np.int64(slots[index, 0] >> _U(32)) & mask
            while larger[slot, 0]:
                slot = (slot + 1) & mask
            larger[slot, 0], larger[slot, 1] = slots[index, 0], slots[index, 1]
