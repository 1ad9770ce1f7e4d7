"""The kernels of the multilevel stage. They share a file, as numba's cache misses edits to others.

Each takes a band of rows as ``(first row, indptr, indices, weights)``. An empty `weights` stands
for ones, and an empty `within` for none, so that each is compiled only once.
"""

from typing import NamedTuple

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array

# Entries between a label's request from memory and its use.
_AHEAD = 48
# Gains and volumes below this share of a node's degree are rounding error.
_ROUNDING = 1e-9
# Lighter weights are drawn together by this power, so that in float32 they keep their order and
# none rounds to zero, which would leave its nodes without a label.
_LIGHT, _LIGHT_POWER = 1e-20, 1 / 20

_at, _prefetch, _index = engine.simd.element, engine.simd.prefetch, np.uint32


class Rows(NamedTuple):
    """A band in CSR form, in which a column may be repeated."""

    first: int
    indptr: Array
    indices: Array
    weights: Array


@engine.kernel(inline="always")
def _weight(weights: Array, entry: int) -> float:
    return np.float64(_at(weights, entry)) if len(weights) else 1.0


@engine.kernel(inline="always")
def _mask_for(n_keys: int) -> int:
    """One less than the slots of a hash table in which that many keys seldom collide."""
    size = 1024
    while size < 3 * n_keys:
        size *= 2
    return size - 1


@engine.kernel
def _new_tally(n_keys: int) -> tuple[Array, Array, Array]:
    """A hash table of keys and sums, and a list of its slots in use. It stays in cache."""
    size = _mask_for(n_keys) + 1
    return np.full(size, -1, np.int32), np.zeros(size), np.empty(n_keys + 1, np.uint32)


@engine.kernel(inline="always")
def _tally(
    keys: Array, sums: Array, used: Array, n_used: int, mask: int, key: int, weight: float
) -> int:
    slot = _index((key * 0x9E3779B1 >> 15) & mask)
    while (keys[slot] != key) & (keys[slot] >= 0):
        slot = _index((slot + 1) & mask)
    used[_index(n_used)] = slot
    n_used += keys[slot] < 0
    keys[slot] = key
    sums[slot] += weight
    return int(n_used)


@engine.kernel
def _longest(indptr: Array) -> int:
    longest = 0
    for row in range(len(indptr) - 1):
        longest = max(longest, indptr[row + 1] - indptr[row])
    return longest


@engine.kernel
def place_entries(
    rows: Array,
    columns: Array,
    values: Array,
    shift: int,
    scale: float,
    free: Array,
    indices: Array,
    weights: Array,
) -> None:
    """Put entries into a band, in which `free` is each row's next position."""
    for entry in range(len(rows)):
        row = _index(rows[entry])
        place = _index(free[row])
        free[row] += 1
        indices[place] = columns[entry] + shift
        if len(weights):
            weight = values[entry] * scale
            if weight < _LIGHT:
                weight = _LIGHT * (weight / _LIGHT) ** _LIGHT_POWER
            weights[place] = weight


@engine.kernel
def add_volumes(band: Rows, labels: Array, volumes: Array) -> None:
    first, indptr, _, weights = band
    for row in range(len(indptr) - 1):
        degree = 0.0 if len(weights) else float(indptr[row + 1] - indptr[row])
        if len(weights):
            for entry in range(indptr[row], indptr[row + 1]):
                degree += _at(weights, entry)
        volumes[_index(labels[first + row])] += degree


@engine.kernel
def propose_moves(
    band: Rows,
    order: Array,
    labels: Array,
    own: Array,
    volumes: Array,
    within: Array,
    penalty: float,
    stirred: Array,
    alone: bool,
    keeps_count: bool,
    moves: Array,
) -> int:
    """Give each row in `order` the community that raises modularity most, in `own`.

    `own` has the band's labels, and `labels` all others. A move is listed as its node, target,
    gain in weight and degree, and marks the neighbours that it leaves in `stirred`. Only a band
    that is `alone` changes `volumes`. With `keeps_count`, no community is emptied or founded.
    Returns the number of moves.
    """
    first, indptr, indices, weights = band
    longest, last, n_moves = _longest(indptr), len(indices) - 1, 0
    keys, sums, used = _new_tally(longest)
    near, pulls = np.empty(longest, np.int32), np.empty(longest)
    for row in order:
        node, start, length = first + row, indptr[row], indptr[row + 1] - indptr[row]
        label, degree, held, linked = own[row], 0.0, 0.0, 0.0
        for step in range(length):
            _prefetch(labels, _at(indices, min(start + step + _AHEAD, last)))
            other, weight = _at(indices, start + step), _weight(weights, start + step)
            in_band = _index(other - first) < _index(len(own))
            stored, fresh = _at(labels, other), _at(own, other - first if in_band else 0)
            theirs = fresh if in_band else stored
            degree += weight
            weight *= other != node
            if len(within):
                allowed = _at(within, other) == _at(within, node)
                theirs, weight = theirs if allowed else label, weight * allowed
            near[_index(step)], pulls[_index(step)] = theirs, weight
            linked += weight
            held += weight * (theirs == label)
        cost = penalty * degree
        best = held - cost * (volumes[_index(label)] - degree) + _ROUNDING * degree
        if best >= linked - held:  # all other communities together would not draw it away
            continue
        if keeps_count and volumes[label] <= (1 + _ROUNDING) * degree:
            continue
        n_used, mask = 0, _mask_for(length)
        for step in range(length):
            _prefetch(volumes, _at(near, step))
            n_used = _tally(keys, sums, used, n_used, mask, _at(near, step), _at(pulls, step))
        target, drawn = label, held
        for slot in used[:n_used]:
            gain = sums[slot] - cost * _at(volumes, keys[slot])
            if gain > best and keys[slot] != label and sums[slot] > 0:
                best, target, drawn = gain, keys[slot], sums[slot]
            keys[slot], sums[slot] = -1, 0.0
        if best < 0 and not keeps_count and volumes[node] <= _ROUNDING * degree:
            target, drawn = node, 0.0  # it is better alone, under its own number
        if target == label:
            continue
        own[row] = target
        moves[n_moves, 0], moves[n_moves, 1] = node, target
        moves[n_moves, 2], moves[n_moves, 3] = drawn - held, degree
        n_moves += 1
        if alone:
            volumes[label] -= degree
            volumes[target] += degree
        if len(stirred):
            stirred[node] = True
            for step in range(length):
                other = _index(_at(indices, start + step))
                if (_at(near, step) != target) & (not stirred[other]):
                    stirred[other] = True
    return n_moves


@engine.kernel
def commit_moves(
    moves: Array, labels: Array, volumes: Array, penalty: float, keeps_count: bool
) -> int:
    """Make those moves that still gain after the ones before them. Returns how many."""
    made = 0
    for move in range(len(moves)):
        node, target, degree = int(moves[move, 0]), int(moves[move, 1]), moves[move, 3]
        label = labels[node]
        deserted = target != node and volumes[target] <= _ROUNDING * degree
        growth = volumes[target] - volumes[label] + degree
        needed = keeps_count and volumes[label] <= (1 + _ROUNDING) * degree
        if moves[move, 2] > penalty * degree * growth and not (deserted or needed):
            labels[node] = target
            volumes[label] -= degree
            volumes[target] += degree
            made += 1
    return made


@engine.kernel
def fill_confidence(
    band: Rows,
    labels: Array,
    volumes: Array,
    penalty: float,
    sharpness: float,
    n_rivals: float,
    out: Array,
) -> None:
    """The softmax of a node's gains, at its own community.

    The rivals are its neighbours' communities, and about `n_rivals` to which it has no edge.
    """
    first, indptr, indices, weights = band
    (keys, sums, used), last = _new_tally(_longest(indptr) + 1), len(indices) - 1
    for row in range(len(out)):
        label, degree, linked, squares = labels[first + row], 0.0, 0.0, 0.0
        mask = _mask_for(indptr[row + 1] - indptr[row] + 1)
        n_used = _tally(keys, sums, used, 0, mask, label, 0.0)
        for entry in range(indptr[row], indptr[row + 1]):
            _prefetch(labels, _at(indices, min(entry + _AHEAD, last)))
            other, weight = _at(indices, entry), _weight(weights, entry)
            degree += weight
            weight *= other != first + row
            linked += weight
            squares += weight * weight
            n_used = _tally(keys, sums, used, n_used, mask, _at(labels, other), weight)
        # Weights count in units of the node's own typical edge.
        scale, cost = sharpness * linked / squares if squares else 0.0, penalty * degree
        own, odds = sums[used[0]] - cost * (volumes[label] - degree), 1.0
        odds += n_rivals * np.exp(-scale * sums[used[0]]) if linked else 0.0
        for slot in used[:n_used]:
            if keys[slot] != label and sums[slot] > 0 and scale * (sums[slot] - own) > -12:
                odds += np.exp(scale * (sums[slot] - cost * volumes[keys[slot]] - own))
            keys[slot], sums[slot] = -1, 0.0
        out[row] = 1 / odds if degree else 0.0


@engine.kernel
def merge_rows(band: Rows, sorted_rows: Array, n_labels: int, out: Rows) -> int:
    """Add up the rows of each name, and repeats of a column. Returns the number of names.

    An item of `sorted_rows` has a name in its upper 32 bits, and a row in its lower.
    """
    _, indptr, indices, weights = band
    _, new_indptr, new_indices, new_weights = out
    keys, sums, used = _new_tally(0)
    low = count = filled = new_indptr[0] = 0
    while low < len(sorted_rows):
        high, length = low, 0
        while high < len(sorted_rows) and sorted_rows[high] >> 32 == sorted_rows[low] >> 32:
            row = sorted_rows[high] & 0xFFFFFFFF
            high, length = high + 1, length + indptr[row + 1] - indptr[row]
        if min(length, n_labels) >= len(used):
            keys, sums, used = _new_tally(min(2 * length, n_labels))
        n_used, mask = 0, _mask_for(min(length, n_labels))
        for place in range(low, high):
            row = sorted_rows[place] & 0xFFFFFFFF
            later = sorted_rows[min(place + 4, len(sorted_rows) - 1)] & 0xFFFFFFFF
            _prefetch(indices, indptr[later])
            for entry in range(indptr[row], indptr[row + 1]):
                key = _at(indices, entry)
                n_used = _tally(keys, sums, used, n_used, mask, key, _weight(weights, entry))
        for slot in used[:n_used]:
            new_indices[_index(filled)], new_weights[_index(filled)] = keys[slot], sums[slot]
            filled += sums[slot] > 0
            keys[slot], sums[slot] = -1, 0.0
        low, count = high, count + 1
        new_indptr[count] = filled
    return count


@engine.kernel
def look_up(table: Array, indices: Array, out: Array) -> None:
    """``out = table[indices]``, which may be `indices` itself."""
    for entry in range(len(indices)):
        _prefetch(table, _at(indices, min(entry + _AHEAD, len(indices) - 1)))
        out[entry] = _at(table, indices[entry])


@engine.kernel
def _root(parents: Array, node: int) -> int:
    while _at(parents, node) != node:
        above = _at(parents, _at(parents, node))
        parents[_index(node)] = above
        node = above
    return node


@engine.kernel
def join_alike(
    band: Rows, labels: Array, within: Array, lane: int, n_lanes: int, parents: Array
) -> None:
    """Union the ends of edges that agree in `labels` and `within`, under the lowest node.

    A lane takes its own share of the labels, so lanes never touch the same parents.
    """
    first, indptr, indices, weights = band
    alike, last = np.empty(_longest(indptr) + 1, np.int32), len(indices) - 1
    for row in range(len(indptr) - 1):
        node, label, count = first + row, labels[first + row], 0
        if label % n_lanes != lane:
            continue
        for entry in range(indptr[row], indptr[row + 1]):
            _prefetch(labels, min(_at(indices, min(entry + _AHEAD, last)), node))
            other = alike[_index(count)] = _at(indices, entry)
            same = _at(labels, min(other, node)) == label
            count += same & (other < node) & (_weight(weights, entry) > 0)
            _prefetch(parents, min(other, node))
        root = _root(parents, node)
        for other in alike[:count]:
            if not len(within) or _at(within, other) == _at(within, node):
                theirs = _root(parents, other)
                parents[_index(max(root, theirs))] = min(root, theirs)
                root = min(root, theirs)


@engine.kernel
def number_roots(parents: Array) -> int:
    """Turn parents, none of which is above its child, into labels. Returns their number."""
    count = 0
    for node in range(len(parents)):
        is_root = parents[node] == node
        parents[node] = count if is_root else parents[parents[node]]
        count += is_root
    return count


@engine.kernel
def renumber(labels: Array, names: Array) -> int:
    """Number the labels from 0 as they appear, with `names` as workspace. Returns how many."""
    names[:], count = -1, 0
    for node in range(len(labels)):
        label = _index(labels[node])
        if names[label] < 0:
            names[label], count = count, count + 1
        labels[node] = names[label]
    return count


@engine.kernel
def add_by_label(labels: Array, amounts: Array, totals: Array) -> None:
    """`numpy.bincount` without its copy of the labels. An empty `amounts` stands for ones."""
    for node in range(len(labels)):
        totals[_index(labels[node])] += amounts[node] if len(amounts) else 1


@engine.kernel
def label_isolated(band: Rows, labels: Array, label: int) -> None:
    first, indptr, _, weights = band
    for row in range(len(indptr) - 1):
        entry = indptr[row]
        while entry < indptr[row + 1] and _weight(weights, entry) == 0:
            entry += 1
        if entry == indptr[row + 1]:
            labels[first + row] = label


@engine.kernel
def add_loops(band: Rows, loops: Array) -> None:
    first, indptr, indices, weights = band
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            if _at(indices, entry) == first + row:
                loops[first + row] += _weight(weights, entry)


@engine.kernel
def count_triangles(band: Rows, most_work: int) -> tuple[float, float]:
    """Over edges within the band: shared neighbours, and the product of the ends' other edges."""
    first, indptr, indices, _ = band
    keys, sums, used = _new_tally(_longest(indptr))
    shared = pairs = 0.0
    for row in range(len(indptr) - 1):
        own = indices[indptr[row] : indptr[row + 1]]
        for other in own:
            if first + row < other < first + len(indptr) - 1:
                theirs = indices[indptr[other - first] : indptr[other - first + 1]]
                n_used, mask = 0, len(keys) - 1
                for key in own:
                    n_used = _tally(keys, sums, used, n_used, mask, key, 0.0)
                for key in theirs:
                    is_new = _tally(keys, sums, used, n_used, mask, key, 0.0) > n_used
                    shared += not is_new and key != other and key != first + row
                    if is_new:
                        keys[used[n_used]] = -1
                keys[used[:n_used]] = -1
                pairs += (len(own) - 1) * (len(theirs) - 1)
                most_work -= len(own) + len(theirs)
                if most_work < 0:
                    return shared, pairs
    return shared, pairs
