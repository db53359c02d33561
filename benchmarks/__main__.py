"""Times fusestep beside its peers, and prints Markdown tables. A ratio above 1 favours fusestep."""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks import publishing, running
from benchmarks.layouts import markdown
from benchmarks.races import FAILED, OURS, WRONG
from benchmarks.steps import FUSED, NEWER, UNFUSED
from benchmarks.tables import PUBLISHED, TABLES
from benchmarks.training import ALL
from benchmarks.workloads import WORKLOADS


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, optimizers = parser.add_argument, list(dict.fromkeys([*FUSED, *UNFUSED, *NEWER, *ALL]))
    add("--tables", nargs="+", choices=list(TABLES), default=PUBLISHED, metavar="NAME", help=", ".join(TABLES))
    add("--workloads", nargs="+", choices=list(WORKLOADS), help="for the tables that have workloads")
    add("--optimizers", nargs="+", choices=optimizers, metavar="NAME", help="for the tables of many optimizers")
    add("--seconds", type=float, default=1.0, help="the least time for a usual race (default: 1)")
    add("--json", type=Path, default="out/benchmark.json", help="gets each table as it ends (default: %(default)s)")
    add("--publish", action="store_true", help="also put each into benchmarks/results.json, and redraw the manual")
    add("--redraw", action="store_true", help="measure nothing, and redraw the manual from benchmarks/results.json")
    args = parser.parse_args(arguments)
    if args.publish and (args.workloads or args.optimizers):
        parser.error("--publish replaces whole tables, so it takes no --workloads or --optimizers")
    if args.publish and (placeless := set(args.tables) - set(PUBLISHED)):
        parser.error(f"the manual has no place for {', '.join(sorted(placeless))}")
    return args


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    if args.redraw:
        publishing.redraw()
        return
    print(publishing.described(running.setup()), flush=True)
    failures = []
    for name in args.tables:
        try:
            if not _run(name, args):
                failures.append(name)
        except Exception:
            traceback.print_exc()
            failures.append(name)
    if failures:
        sys.exit(f"Something failed in: {' '.join(failures)}")


def _run(name: str, args: argparse.Namespace) -> bool:
    """Measures, prints and saves a table. Returns whether every contender that ran did so, and fusestep rightly."""
    result = running.measure(name, args)
    publishing.save(args.json, name, result)
    caption = f"{name} ({result['seconds to measure']:.0f} s): {TABLES[name].measure.__doc__}"
    print(f"\n{caption}\n\n{publishing.warning(result)}{markdown(TABLES[name].layout(result['rows']))}", flush=True)
    if args.publish:
        publishing.save(publishing.RESULTS, name, result)
        publishing.redraw()
    races = [row["seconds"] for row in result["rows"] if "seconds" in row]
    return not any(FAILED in times.values() or times[OURS] == WRONG for times in races)


if __name__ == "__main__":
    main()
