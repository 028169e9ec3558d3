"""A step's spans as the one array that is uploaded for it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .plan import Span
from .workspace import StepShape


class Inputs(NamedTuple):
    """Laid out as `shape.sections` says. The tokens come first."""

    shape: StepShape
    values: np.ndarray


def pack_inputs(spans: Sequence[Span], tile_rows: int, graph_rows: Sequence[int]) -> Inputs:
    """A step in which every row draws a token is padded to the next of `graph_rows`, if there is one."""
    groups = len(spans[0].sequence.tables)
    tokens, positions, logit_rows, tiles, tables = (array("i") for _ in range(5))
    starts = [array("i") for _ in range(groups)]
    decodes = 0
    for sequence, start, rows, scored, draws, pending_slot in spans:
        row = len(tokens)
        if rows == 1:
            decodes += 1
            tokens.append(sequence.tokens[start] if pending_slot is None else -1 - pending_slot)
            positions.append(start)
        else:
            tokens += sequence.tokens[start : start + rows]
            positions.extend(range(start, start + rows))
            for first in range(0, rows, tile_rows):
                tiles.extend((row + first, min(tile_rows, rows - first)))
        if scored:
            logit_rows.extend(row + position - start for position in scored)
        if draws:
            logit_rows.append(row + rows - 1)
        for group_starts, table in zip(starts, sequence.tables, strict=True):
            group_starts.extend([len(tables)] * rows)
            tables += table
    shape = StepShape(len(tokens), decodes, len(tiles) // 2, len(logit_rows))
    if shape.rows == shape.decodes == shape.logit_rows:
        padded = next((size for size in graph_rows if size >= shape.rows), shape.rows)
        for group_starts in starts:
            group_starts.extend([-1] * (padded - shape.rows))
        shape = StepShape(padded, padded, 0, padded)
    sections = shape.sections(groups)
    values = np.zeros(sections[-1].start + len(tables), np.int32)
    for section, part in zip(sections, (tokens, positions, logit_rows, tiles, *starts, tables), strict=True):
        values[section.start : section.start + len(part)] = part
    return Inputs(shape, values)
