"""Requests from a trace of arrival times and sizes, with models drawn from a Zipf distribution."""

import csv
import itertools
import random
from datetime import datetime
from pathlib import Path

from embermesh.control.simulator import Arrival


def read_trace(path: Path, models: list[str], requests: int, per_s: float, shrink: float = 1.0) -> list[Arrival]:
    """The start of a CSV of times, prompt tokens and output tokens, at a mean rate and `shrink` times smaller."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = itertools.islice(csv.reader(file), 1, requests + 1)
        rows = [(datetime.fromisoformat(at).timestamp(), int(prompt), int(output)) for at, prompt, output in lines]
    stretch = len(rows) / per_s / (rows[-1][0] - rows[0][0])
    drawn = random.Random(0).choices(models, [1 / rank for rank in range(1, len(models) + 1)], k=len(rows))
    return [
        Arrival((at_s - rows[0][0]) * stretch, model, max(round(prompt / shrink), 1), max(round(output / shrink), 1))
        for model, (at_s, prompt, output) in zip(drawn, rows, strict=True)
    ]
