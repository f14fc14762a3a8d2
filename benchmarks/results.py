"""Turning timings into tables of plain data, and those into Markdown."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks.measure import Entry, Timing
from benchmarks.sections import COST, PARITY, SHARE_OF_COPY, SPEEDUP, Row, Table, copied_bytes

Json = dict[str, Any]
OURS = "jax_sgmm"


def fill(table: Table, timings: Mapping[Entry, Timing]) -> Json:
    """A table with its measurements, as it is saved."""
    rows = [_fill_row(table, row, timings) for row in table.rows]
    figures = [row["figure"] for row in rows]
    # A mean over only the rows that worked would flatter.
    has_mean = len(rows) > 1 and table.figure == SPEEDUP and None not in figures
    return {
        "title": table.title,
        "unit": table.unit,
        "figure": table.figure,
        "against": [name for name in table.against if name in table.rows[0].others],
        "sizes": table.sizes,
        "rows": rows,
        "mean": statistics.geometric_mean(figures) if has_mean else None,
    }


def _fill_row(table: Table, row: Row, timings: Mapping[Entry, Timing]) -> Json:
    seconds = timings[row.ours].seconds
    against = [timings[row.others[name]].seconds for name in table.against if name in row.others]
    comparable = seconds and against and None not in against
    filled = {
        "label": row.label,
        "timings": {n: timings[e]._asdict() for n, e in ({OURS: row.ours} | row.others).items()},
        "rate": row.work / seconds / 1e12 if seconds else None,
        "figure": _figure(table.figure, row, seconds, against) if comparable else None,
    }
    if table.floor:
        copy = row.others["copy"]
        copy_seconds = timings[copy].seconds
        filled["floor"] = copy_seconds and copy_seconds * row.work / copied_bytes(copy)
    return filled


def _figure(figure: str, row: Row, seconds: float, against: list[float]) -> float:
    if figure == SHARE_OF_COPY:
        return row.work / seconds / (copied_bytes(row.others["copy"]) / against[0])
    if figure == COST:
        return seconds / sum(against)
    return min(against) / seconds


def describe_figure(table: Json) -> str:
    """What the last column of a table means."""
    names = table["against"]
    if table["figure"] in (SPEEDUP, PARITY):
        return f"speed against {'the fastest of ' if len(names) > 1 else ''}{', '.join(names)}"
    if table["figure"] == COST:
        return f"time over {' + '.join(names)}"
    return "share of copy bandwidth"


def markdown(table: Json) -> str:
    rows = [_cells(table, row) for row in table["rows"]]
    if table["mean"]:
        mean = {"": "geometric mean", describe_figure(table): f"{table['mean']:.2f}"}
        rows.append(dict.fromkeys(rows[0], "") | mean)
    return grid([list(rows[0]), *(list(row.values()) for row in rows)])


def _cells(table: Json, row: Json) -> dict[str, str]:
    cells = {"": row["label"]}
    for name, timing in row["timings"].items():
        if name != "copy":
            cells[f"{name} us"] = microseconds(timing["seconds"])
        if name == OURS:
            cells[table["unit"]] = number(row["rate"], 1, 0 if table["unit"] == "TFLOPS" else 2)
    if "floor" in row:
        cells["weights alone us"] = microseconds(row["floor"])
    if table["sizes"]:
        kind = table["sizes"].removesuffix("_bytes")
        for name, timing in row["timings"].items():
            cells[f"{name} {kind} MiB"] = number(timing[table["sizes"]], 2**-20, 0)
    if table["against"]:
        cells[describe_figure(table)] = number(row["figure"], 1, 2)
    return cells


def number(value: float | None, scale: float, decimals: int) -> str:
    return "failed" if value is None else f"{value * scale:.{decimals}f}"


def microseconds(seconds: float | None) -> str:
    return number(seconds, 1e6, 1 if seconds and seconds < 1e-4 else 0)


def grid(lines: list[list[str]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def summary(tables: list[Json]) -> str:
    """One line for each comparison with a peer."""
    lines = [["work", "against", "mean", "worst"]]
    for table in tables:
        if table["figure"] == SPEEDUP and table["against"]:
            figures = [row["figure"] for row in table["rows"]]
            worst = None if None in figures else min(figures)
            against = describe_figure(table).removeprefix("speed against ")
            numbers = [number(value, 1, 2) for value in (table["mean"] or worst, worst)]
            lines.append([table["title"], against, *numbers])
    return grid(lines) if lines[1:] else "No peer was timed."
