"""The tokenizer for edge lists and Matrix Market files.

It yields plain integers or text. Decimal numbers are text here, and Arrow converts them.
"""

from typing import Any

import numpy as np

from streamsvd.kernels.jit import kernel
from streamsvd.kernels.parsing_words import load_word, trailing_zeros
from streamsvd.kernels.spans import Array

# Flags in the table of character classes. A separator that is also a space may be repeated.
SEPARATOR, LINE_END, SPACE, COMMENT, TERMINATOR = 1, 2, 4, 8, 16
# How a call ended.
DONE, NEEDS_TEXT, RAGGED, EMPTY_FIELD, BAD_QUOTE, TOO_LONG = range(6)
# Places in the tallies. The last two are offsets within the block, or -1.
RECORDS, COMMENTS, BLANKS, BAD_LINES, FIRST_BAD_LINE, FIRST_EDGELIKE_COMMENT = range(6)

_QUOTE, _SPACE, _ZERO, _MINUS, _CR, _LF = b'" 0-\r\n'
_BYTE_ORDER_MARK = 0xBFBBEF  # which starts each of several files that were joined
_U = np.uint64  # as an index, spares numba's check for negative ones


@kernel(_nrt=False)  # counting references to the arrays would take more than half the time
def tokenize(
    text: Array,
    size: int,
    classes: Array,
    slots: Array,
    as_text: Array,
    skip_bad: bool,
    longest_line: int,
    numbers: Array,
    strings: Array,
    starts: Array,
    tallies: Array,
) -> tuple[int, int, int]:
    """Read the lines in ``text[:size]``, which ends in a line end and has 8 more bytes after it.

    Column ``c`` of record ``r`` goes to ``numbers[slots[c], r + 1]``, unless that slot is -1. For
    a slot marked in `as_text`, the number is where the field ends in ``strings[slot]``. The
    record's line begins at ``starts[r]``. There must be room for ``size // 2 + 2`` records.

    Returns how the call ended, the start of the line at fault, and a detail: the slot that
    needs text or is empty, or a ragged line's number of fields.
    """
    width, position = len(slots), 0
    records = comments = blanks = bad_lines = 0
    first_bad = first_edgelike = -1
    for slot in range(len(as_text)):
        numbers[slot, 0] = 0
    while position < size:
        start = position
        if text[_U(start)] == 0xEF and load_word(text, start) & _U(0xFFFFFF) == _U(
            _BYTE_ORDER_MARK
        ):
            position += 3
        position = _skip_spaces(text, classes, position)
        is_comment = classes[text[_U(position)]] & COMMENT
        edgelike = is_comment and not classes[text[_U(position + 1)]]
        fields = filled = detail = 0
        problem = DONE
        while True:
            slot = slots[_U(fields)] if fields < width else -1
            fields += 1
            value, end = _integer(text, position)
            ends_field = end > position and classes[text[_U(end)]] & (SEPARATOR | LINE_END)
            if ends_field and (slot < 0 or not as_text[_U(slot)]):
                filled, position = fields, end
                if slot >= 0:
                    numbers[_U(slot), _U(records + 1)] = value
            else:
                begin, end, position, quoted = _field(text, classes, position)
                if end > begin:
                    filled = fields
                if end < begin:
                    filled, problem = fields, BAD_QUOTE
                elif slot < 0:
                    pass
                elif end == begin:
                    if problem < EMPTY_FIELD:
                        problem, detail = EMPTY_FIELD, slot
                elif as_text[slot]:
                    used = numbers[slot, records]
                    numbers[slot, records + 1] = _copy(
                        text, begin, end, quoted, strings, slot, used
                    )
                else:
                    numbers[slot, records + 1], stop = _integer(text, begin)
                    if stop != end and problem == DONE:
                        problem, detail = NEEDS_TEXT, slot
            if classes[text[_U(position)]] & LINE_END:
                break
            position = _skip_spaces(text, classes, position + 1)
        if position - start > longest_line:
            return TOO_LONG, start, 0
        if text[_U(position)] == _CR and position + 1 < size and text[_U(position + 1)] == _LF:
            position += 1
        position += 1

        if is_comment:
            comments += 1
            if edgelike and filled == width and first_edgelike < 0:
                first_edgelike = start
        elif filled == 0:
            blanks += 1
        else:
            if classes[_SPACE] & SEPARATOR:  # spaces at the end of a line make no field
                fields = filled
            if problem != BAD_QUOTE and (fields < width or filled > width):
                problem, detail = RAGGED, filled
            if problem == DONE:
                starts[_U(records)] = start
                records += 1
            elif skip_bad and problem != NEEDS_TEXT:
                first_bad = start if first_bad < 0 else first_bad
                bad_lines += 1
            else:
                return problem, start, detail
    tallies[RECORDS], tallies[COMMENTS], tallies[BLANKS] = records, comments, blanks
    tallies[BAD_LINES], tallies[FIRST_BAD_LINE] = bad_lines, first_bad
    tallies[FIRST_EDGELIKE_COMMENT] = first_edgelike
    return DONE, size, 0


@kernel(forceinline=True)
def _skip_spaces(text: Array, classes: Array, position: int) -> int:
    while classes[text[_U(position)]] & SPACE:
        position += 1
    return position


@kernel(forceinline=True)
def _integer(text: Array, begin: int) -> tuple[Any, int]:
    """The plain 64-bit integer at `begin` and where it ends, which is `begin` if there is none.

    Plain is how Python prints it: no plus sign, no leading zero, no ``-0``.
    """
    first = begin
    if text[_U(begin)] == _MINUS:
        first += 1
    word = load_word(text, first) ^ _U(0x3030303030303030)
    others = (word + _U(0x7676767676767676) | word) & _U(0x8080808080808080)
    digits = trailing_zeros(others) >> 3
    if digits == 0 or (word & _U(0xFF) == 0 and first + digits > begin + 1):
        return 0, begin
    # Add up neighbouring digits, then pairs, then fours.
    word <<= _U(64 - 8 * digits)
    word = (word * _U(10 << 8 | 1)) >> _U(8) & _U(0x00FF00FF00FF00FF)
    word = (word * _U(100 << 16 | 1)) >> _U(16) & _U(0x0000FFFF0000FFFF)
    word = (word * _U(10_000 << 32 | 1)) >> _U(32)
    end = first + digits
    if digits == 8:
        while _ZERO <= text[_U(end)] <= _ZERO + 9:
            word = word * _U(10) + _U(text[_U(end)] - _ZERO)
            end += 1
        if end - first > 19 or word > _U(2**63 - 1) + _U(first - begin):
            return 0, begin
    return (-np.int64(word) if first > begin else np.int64(word)), end


@kernel(forceinline=True)
def _field(text: Array, classes: Array, begin: int) -> tuple[int, int, int, bool]:
    """Where a field's content begins and ends, where its separator is, and if it is quoted.

    With faulty quotes, the content ends before it begins.
    """
    quoted = text[_U(begin)] == _QUOTE
    position = begin
    if quoted:
        position += 1
        while not classes[text[_U(position)]] & LINE_END:
            position += 1
            if text[_U(position - 1)] == _QUOTE:
                if text[_U(position)] != _QUOTE:
                    break
                position += 1
        else:
            return begin, begin - 1, position, quoted
    after_quotes = position
    while not classes[text[_U(position)]] & (SEPARATOR | LINE_END):
        position += 1
    end = position
    while end > after_quotes and classes[text[_U(end - 1)]] & SPACE:
        end -= 1
    if end > after_quotes and classes[text[_U(end - 1)]] & TERMINATOR:
        following = _skip_spaces(text, classes, end)
        if classes[text[_U(following)]] & LINE_END:
            end -= 1
            while end > after_quotes and classes[text[_U(end - 1)]] & SPACE:
                end -= 1
    if not quoted:
        return begin, end, position, quoted
    return begin + 1, (end - 1 if end == after_quotes else begin), position, quoted


@kernel(forceinline=True)
def _copy(
    text: Array, begin: int, end: int, quoted: bool, strings: Array, slot: int, used: int
) -> int:
    while begin < end:
        character = text[_U(begin)]
        strings[_U(slot), _U(used)] = character
        used += 1
        begin += 2 if quoted and character == _QUOTE else 1
    return used
