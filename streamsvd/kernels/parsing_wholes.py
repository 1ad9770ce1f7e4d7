"""Whole numbers that are spelt as floats, as pandas, R and NumPy write ids."""

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.spans import Array

_ZERO, _NINE, _MINUS, _PLUS, _POINT, _SMALL_E, _CAPITAL_E = b"09-+.eE"
_LARGEST = 2**63 - 1


@kernel(_nrt=False)
def read_wholes(offsets: Array, text: Array, numbers: Array, whole: Array) -> int:
    """Mark the strings that are `whole`, and put their values in `numbers`, without rounding.

    Returns how many of them are not spelt plainly.
    """
    respelt = 0
    for index in range(len(numbers)):
        numbers[index], whole[index], plain = _whole(text, offsets[index], offsets[index + 1])
        respelt += whole[index] and not plain
    return respelt


@kernel(forceinline=True)
def _whole(text: Array, begin: int, end: int) -> tuple[int, bool, bool]:
    """A value, whether it is whole, and whether it is plain. ``007`` and ``+1`` are codes."""
    first = begin + (begin < end and text[begin] == _MINUS)
    point = _digits_end(text, first, end)
    if point == first or (text[first] == _ZERO and point > first + 1):
        return 0, False, False
    stop = _digits_end(text, point + 1, end) if point < end and text[point] == _POINT else point
    exponent = 0
    if stop < end:
        signed = stop + 1 < end and text[stop + 1] == _PLUS
        digits = stop + 1 + signed
        # Hashes and catalogue codes, such as 12e45, 1E5 and 2e10, are not numbers.
        marked = signed or stop > point or (end - first == 3 and text[stop] == _SMALL_E)
        if not (marked and (text[stop] == _SMALL_E or text[stop] == _CAPITAL_E)):
            return 0, False, False
        if not 0 < end - digits <= 3 or _digits_end(text, digits, end) < end:
            return 0, False, False
        for at in range(digits, end):
            exponent = 10 * exponent + text[at] - _ZERO
    value, last = 0, point + exponent
    for at in range(first, max(stop, last + 1)):
        digit = text[at] - _ZERO if at < stop else 0
        if at == point:
            continue
        if (at > last and digit) or (at <= last and value > (_LARGEST - digit) // 10):
            return 0, False, False
        if at <= last:
            value = 10 * value + digit
    if first > begin and value == 0:
        return 0, False, False
    return (-value if first > begin else value), True, point == end


@kernel(forceinline=True)
def _digits_end(text: Array, at: int, end: int) -> int:
    while at < end and _ZERO <= text[at] <= _NINE:
        at += 1
    return at
