"""Packs a forest's units into rows of fixed length, with each shared segment once in a row."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from geopo.forest import Forest
from geopo.ladder import rung

# A row's units are laid out as [units, width] for the loss. This bounds that, in row lengths.
UNIT_SPACE = 64
# How many units that do not fit are passed over in search of one that fills the gap.
LOOK_AHEAD = 32
# Rows are shorter than the longest allowed by at most this factor, to bound compilations.
SHORTEST_ROW = 4
# Rows that hold more than this many times the tokens needed are worth the memory of longer ones.
LOOSEST = 1.5


class Packed(NamedTuple):
    """One micro-batch."""

    # [rows, tokens], trees in depth-first order
    tokens: Any
    positions: Any
    ends: Any  # where the token's subtree ends
    # [rows, tokens], the trained tokens first, unit by unit
    sources: Any  # the input that predicts the token
    targets: Any
    # [rows, units]
    units: Any
    starts: Any  # into `sources` and `targets`
    lengths: Any  # 0 for padding


class Row(NamedTuple):
    units: list[int]
    nodes: set[int]


class Batch(NamedTuple):
    """A micro-batch before its tokens are laid out."""

    rows: list[Row]
    length: int
    most_units: int


def pack(
    forest: Forest, units: Sequence[int], rows: int, row_tokens: Sequence[int], width: int
) -> list[Packed]:
    """Every unit is in exactly one row, whole. Its other ancestors there are untrained context.

    It takes the first of `row_tokens` at which padding and repeated context do not add too much.
    """
    paths = {unit: forest.context([unit]) for unit in units}
    sizes = {i: forest.nodes[i].input_count for path in paths.values() for i in path}
    # Depth-first, with the longest siblings first, so that short ones are left to fill the gaps.
    paths = dict(sorted(paths.items(), key=lambda item: [(-sizes[i], i) for i in item[1]]))
    needed = sum(sizes.values())
    for longest in row_tokens:
        batches = list(_batches(paths, sizes, rows, longest, width))
        held = rows * sum(batch.length for batch in batches)
        if len(batches) < 2 or held <= LOOSEST * needed:
            break
    return [_stacked(forest, batch) for batch in batches]


def _batches(
    paths: dict[int, tuple[int, ...]], sizes: dict[int, int], rows: int, row_tokens: int, width: int
) -> Iterator[Batch]:
    pending = list(paths)
    while pending:
        length = _row_length(map(paths.__getitem__, pending), sizes, rows, row_tokens)
        most_units = min(length, max(UNIT_SPACE * length // width, 1))
        filled = [_fill(pending, paths, sizes, length, most_units) for _ in range(rows)]
        yield Batch(filled, length, most_units)


def _row_length(
    paths: Iterator[tuple[int, ...]], sizes: dict[int, int], rows: int, row_tokens: int
) -> int:
    """The length that spreads what is left over all rows with little padding."""
    seen = set(next(paths))
    first = total = sum(sizes[i] for i in seen)
    if first > row_tokens:
        eighth = max(rung(first, 16) // 8, min(row_tokens, 512))
        return -(-first // eighth) * eighth
    for path in paths:
        total += sum(sizes[i] for i in path if i not in seen)
        seen.update(path)
        if total > rows * row_tokens:
            break
    share = (total + (rows - 1) * first) // rows  # each further row repeats some context
    shortest = rung(row_tokens // SHORTEST_ROW, 16)
    length = min(rung(share, shortest), row_tokens)
    if length - share > max(length // 4, 2 * shortest):
        length //= 2  # a full half row and a short one cost less than this one
    return rung(first, length)


def _fill(
    pending: list[int],
    paths: dict[int, tuple[int, ...]],
    sizes: dict[int, int],
    room: int,
    most_units: int,
) -> Row:
    row, place = Row([], set()), 0
    while place < min(len(pending), LOOK_AHEAD) and len(row.units) < most_units:
        path = paths[pending[place]]
        cost = sum(sizes[i] for i in path if i not in row.nodes)
        if cost <= room:
            room -= cost
            row.nodes.update(path)
            row.units.append(pending.pop(place))
        else:
            place += 1
    return row


def _stacked(forest: Forest, batch: Batch) -> Packed:
    laid_out = [_lay_out(forest, row, batch.length, batch.most_units) for row in batch.rows]
    return Packed(*map(np.stack, zip(*laid_out, strict=True)))


def _lay_out(forest: Forest, row: Row, length: int, most_units: int) -> Packed:
    tokens, positions, sources, targets = np.zeros((4, length), np.int32)
    ends = np.arange(1, length + 1, dtype=np.int32)  # padding sees only itself
    spans, subtree_ends, place = {}, {}, 0
    for index in sorted(row.nodes, key=lambda i: forest.nodes[i].path):
        node = forest.nodes[index]
        span = spans[index] = np.arange(place, place + node.input_count)
        tokens[span], positions[span] = forest.inputs(index), node.first_input + span - place
        place += len(span)
        subtree_ends.update(dict.fromkeys(node.path, place))
    for index, span in spans.items():
        ends[span] = subtree_ends[index]

    units, starts, lengths = np.zeros((3, most_units), np.int32)
    place = 0
    for slot, unit in enumerate(row.units):
        units[slot], starts[slot] = unit, place
        for index in forest.units[unit].nodes:
            trained = slice(place, place + len(spans[index]))
            sources[trained], targets[trained] = spans[index], forest.nodes[index].tokens
            place = trained.stop
        lengths[slot] = place - starts[slot]
    return Packed(tokens, positions, ends, sources, targets, units, starts, lengths)
