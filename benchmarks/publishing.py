"""Keeps the results, and draws the manual's figures from them: between `<!-- name -->` and `<!-- /name -->`."""

import json
import textwrap
from pathlib import Path
from typing import Any

from benchmarks import headline
from benchmarks.layouts import filled, markdown
from benchmarks.running import Result
from benchmarks.tables import PUBLISHED, TABLES

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results.json"
LOADED = 0.25  # cores busy with other work, from which a table is marked
UNMEASURED = "Not measured yet."


def load(path: Path) -> dict[str, Result]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(path: Path, name: str, result: Result) -> None:
    """Replaces one table in a file of results."""
    results = load(path) | {name: result}
    text = json.dumps({name: results[name] for name in TABLES if name in results}, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", "utf-8")


def redraw() -> None:
    results = load(RESULTS)
    for path, text in pages(results).items():
        path.write_text(text, "utf-8")
    if "after_backward" in results:
        result = results["after_backward"]
        headline.draw(result["rows"], is_loaded(result), ROOT / "docs/speed.png")


def pages(results: dict[str, Result]) -> dict[Path, str]:
    """Returns the text of each page, with the figures that these results give."""
    tables = {name: _table(name, results.get(name)) for name in PUBLISHED}
    parts = {"docs/performance.md": tables | {"setup": _setups(results)}, "README.md": {"headline": _headline(results)}}
    return {ROOT / page: filled(ROOT / page, places) for page, places in parts.items()}


def _table(name: str, result: Result | None) -> str:
    if not result:
        return UNMEASURED
    compiler = "" if TABLES[name].is_timed else f"\n\nCompiled by Triton {result['setup']['versions']['triton']}."
    return warning(result) + markdown(TABLES[name].layout(result["rows"])) + compiler


def is_loaded(result: Result) -> bool:
    return (result["cores busy with other work"] or 0) >= LOADED


def warning(result: Result) -> str:
    if not is_loaded(result):
        return ""
    return f"**Taken on a loaded machine:** other work kept {result['cores busy with other work']:.1f} cores busy.\n\n"


def _machine(setup: dict[str, Any]) -> str:
    instructions = f"{setup['vectors']}, {'with' if setup['bfloat16 instructions'] else 'no'} bfloat16 instructions"
    policy = f", with OMP_WAIT_POLICY={setup['OMP_WAIT_POLICY']}" if setup["OMP_WAIT_POLICY"] else ""
    return f"{setup['threads']} threads on {setup['processor']} ({instructions}){policy}"


def described(setup: dict[str, Any]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in setup["versions"].items())
    return f"{_machine(setup)}. Versions: {versions}."


def _setups(results: dict[str, Result]) -> str:
    """Says what the tables were measured on: most of them, and then any others by name."""
    tables: dict[str, list[str]] = {}
    for name, result in results.items():
        if TABLES[name].is_timed:
            tables.setdefault(described(result["setup"]), []).append(f"`{name}`")
    if not tables:
        return UNMEASURED
    usual, *others = sorted(tables, key=lambda text: -len(tables[text]))
    paragraphs = [f"Measured with {usual}", *(f"For {', '.join(tables[text])}: {text}" for text in others)]
    return "\n\n".join(map(_wrapped, paragraphs))


def _headline(results: dict[str, Result]) -> str:
    if "after_backward" not in results:
        return UNMEASURED
    result, rows = results["after_backward"], {name: result["rows"] for name, result in results.items()}
    notes = f"{headline.notes(rows)} Measured with {_machine(result['setup'])}."
    parts = [f"{warning(result)}{markdown(headline.table(result['rows']))}", _wrapped(notes)]
    if "recorded" in rows and "recorded_compiled" in rows:
        parts += [
            _wrapped(headline.on_recording(rows["recorded"])),
            _table("recorded_compiled", results["recorded_compiled"]),
        ]
    return "\n\n".join(parts)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)
