"""Lays a table's records out as cells of text. All formatting of numbers is here."""

import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.races import OURS, Times

Record = dict[str, Any]
Cells = list[list[str]]  # the heading first
Layout = Callable[[list[Record]], Cells]


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 1 else (seconds, "s")
    return f"{_three_digits(value)} {unit}"


def multiple(value: float) -> str:
    return f"{_three_digits(value)}×"


def _three_digits(value: float) -> str:
    return f"{value:,.{(value < 9.995) + (value < 99.95)}f}"


# The format of each key that holds a number.
FORMATS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("time", "adopting", "compiling"), duration),
    **dict.fromkeys(("time with ten times the rows", "largest step", "size of a late update"), multiple),
    **dict.fromkeys(("share of the memory limit", "denormal"), "{:.0%}".format),
    **dict.fromkeys(("error of the distance", "on equal scales"), "{:,.1%}".format),
    **dict.fromkeys(("bytes a parameter", "peak, MB"), "{:.1f}".format),
    **dict.fromkeys(("state", "peak", "temporaries, MB"), "{:.2f}".format),
    **dict.fromkeys(("launches", "passes", "registers", "instructions an element"), "{:.0f}".format),
    **dict.fromkeys(("bytes an element", "instructions a byte"), "{:.1f}".format),
}


def fastest_peer(times: Times) -> str | None:
    """Returns its label, or None if there is no ratio to give."""
    peers = [label for label, time in times.items() if label != OURS and not isinstance(time, str)]
    return None if isinstance(times[OURS], str) else min(peers, key=times.__getitem__, default=None)


def own_time(times: Times) -> str:
    return times[OURS] if isinstance(times[OURS], str) else duration(times[OURS])


def against(times: Times, peer: str) -> str:
    """Returns how many times as fast fusestep is, or why that is not known."""
    if isinstance(times[peer], str):
        return times[peer]
    return "" if isinstance(times[OURS], str) else multiple(times[peer] / times[OURS])


def _cells(records: Iterable[Record]) -> Cells:
    rows = [{key: x if isinstance(x, str) else FORMATS[key](x) for key, x in record.items()} for record in records]
    heading = list(dict.fromkeys(key for row in rows for key in row))
    return [heading, *([row.get(key, "") for key in heading] for row in rows)]


def _expanded(records: list[Record], columns_of: Callable[[Times], dict[str, str]]) -> Cells:
    """Puts columns in place of each record's times."""

    def expand(record: Record) -> Record:
        parts = (columns_of(value) if key == "seconds" else {key: value} for key, value in record.items())
        return {key: value for part in parts for key, value in part.items()}

    return _cells(map(expand, records))


def each_peer(records: list[Record]) -> Cells:
    """A row for each record: fusestep's time, and its ratio to each peer."""
    return _expanded(records, lambda times: {x: own_time(times) if x == OURS else against(times, x) for x in times})


def fastest_first(records: list[Record]) -> Cells:
    """The same, for records whose peers differ."""

    def columns(times: Times) -> dict[str, str]:
        best = fastest_peer(times)
        others = [f"{against(times, peer)} {peer}" for peer in times if peer not in (OURS, best)]
        fastest = f"**{against(times, best)}** {best}" if best else ""
        return {OURS: own_time(times), "fastest peer": fastest, "other peers": ", ".join(others)}

    return _expanded(records, columns)


def across(key: str) -> Layout:
    """A column for each value of a label. A cell has the ratio to the fastest peer, and fusestep's time."""

    def layout(records: list[Record]) -> Cells:
        rows: dict[tuple[str, ...], Record] = {}
        for record in records:
            labels = {name: value for name, value in record.items() if isinstance(value, str) and name != key}
            numbers = {name: value for name, value in record.items() if name in FORMATS and name not in labels}
            times, best = record["seconds"], fastest_peer(record["seconds"])
            notes = [f"{peer} {time}" for peer, time in times.items() if peer != OURS and isinstance(time, str)]
            cell = f"{against(times, best)} ({own_time(times)})" if best else own_time(times)
            row = rows.setdefault(tuple(labels.values()), labels)
            row |= {record[key]: ", ".join([cell, *notes])} | numbers
        return _cells(rows.values())

    return layout


def spread_over(key: str) -> Layout:
    """A row for each value of a label, with the spread of its records' ratios to their fastest peers."""

    def layout(records: list[Record]) -> Cells:
        rows = []
        for value in dict.fromkeys(record[key] for record in records):
            chosen = [record for record in records if record[key] == value]
            ratios = sorted(
                (times[peer] / times[OURS], record["optimizer"])
                for record in chosen
                if (peer := fastest_peer(times := record["seconds"]))
            )
            row = {key: value, "names": str(len(ratios)), "on kernels": str(sum(x["on kernels"] for x in chosen))}
            if ratios:
                row["median"] = f"**{multiple(statistics.median(ratio for ratio, _ in ratios))}**"
                row |= {
                    label: f"{multiple(ratios[at][0])} {ratios[at][1]}" for label, at in (("least", 0), ("most", -1))
                }
                row["adopting: median, most"] = ", ".join(
                    duration(pick([max(record["adopting"], 0) for record in chosen]))
                    for pick in (statistics.median, max)
                )
            rows.append(row)
        return _cells(rows)

    return layout


def side_by_side(records: list[Record]) -> Cells:
    """A row for each record. Where it has a list, the cell has those of its values that differ."""

    def cell(key: str, values: list[Any]) -> str:
        return " / ".join(dict.fromkeys(x if isinstance(x, str) else FORMATS[key](x) for x in values))

    return _cells({key: cell(key, x) if isinstance(x, list) else x for key, x in row.items()} for row in records)


def markdown(cells: Cells) -> str:
    heading, *rows = ("| " + " | ".join(row) + " |" for row in cells)
    return "\n".join([heading, "|---" * len(cells[0]) + "|", *rows])


def filled(page: Path, places: dict[str, str]) -> str:
    """Returns a page's text, with some content between each `<!-- name -->` and `<!-- /name -->`."""
    text = page.read_text("utf-8")
    for name, content in places.items():
        place = re.search(rf"^<!-- {name} -->\n(.*?)^<!-- /{name} -->$", text, re.MULTILINE | re.DOTALL)
        if not place:
            raise ValueError(f"{page.name} lacks the lines <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: place.start(1)]}\n{content}\n\n{text[place.end(1) :]}"
    return text
