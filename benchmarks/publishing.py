"""Puts results into the manual."""

import re
import statistics
from pathlib import Path

Table = list[list[str]]  # its heading first

MANUAL = Path(__file__).parent.parent / "docs"


def markdown(table: Table) -> str:
    heading, *rows = ("| " + " | ".join(row) + " |" for row in table)
    return "\n".join([heading, "|---" * len(table[0]) + "|", *rows])


def publish(tables: dict[str, Table], manual: Path = MANUAL) -> None:
    """Replaces the table under each `<!-- name -->` in the page of figures, and redraws the chart from that page."""
    page = manual / "performance.md"
    text = page.read_text("utf-8")
    for name, table in tables.items():
        text, count = _place(name).subn(lambda found, table=table: f"{found[1]}{markdown(table)}\n", text)
        if not count:  # as for a GPU's, the first time
            text += f"\n### `{name}`\n\n<!-- {name} -->\n\n{markdown(table)}\n"
    page.write_text(text, "utf-8")
    _draw({"step": _ratios(text, "step"), "clip and step": _ratios(text, "clip_step")}, manual / "speed.png")


def _place(name: str) -> re.Pattern[str]:
    return re.compile(rf"^(<!-- {name} -->\n\n)((?:\|.*\n)*)", re.MULTILINE)


def _ratios(text: str, name: str) -> dict[str, list[float]]:
    """For each workload, each optimizer's ratio against the fastest peer."""
    heading, _, *rows = (line.strip("| ").split(" | ") for line in _place(name).findall(text)[0][1].splitlines())
    ratios: dict[str, list[float]] = {}
    for row in rows:
        ratios.setdefault(row[0], []).append(float(row[heading.index("PyTorch's fastest")].rstrip("×")))
    return ratios


def _draw(series: dict[str, dict[str, list[float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for side, (label, ratios) in enumerate(series.items()):
        places = [index + 0.4 * side - 0.2 for index in range(len(ratios))]
        axes.bar_label(axes.bar(places, list(map(statistics.median, ratios.values())), 0.4, label=label), fmt="%.1f×")
        axes.set_xticks(range(len(ratios)), list(ratios))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="Times as fast as PyTorch's fastest path, on a CPU", ymargin=0.12)
    axes.legend()
    figure.savefig(path)
