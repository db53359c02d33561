"""Times fusestep beside its peers, and prints Markdown tables. Ratios above 1 favour fusestep."""

import argparse
import json
import sys
from pathlib import Path

import torch

import fusestep
from benchmarks.contenders import OPTIMIZERS
from benchmarks.publishing import Table, markdown, publish
from benchmarks.steps import SLOW_PEERS
from benchmarks.tables import TABLES, USUAL
from benchmarks.workloads import A_GROUP_EACH, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=USUAL)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, A_GROUP_EACH], help="default: each table's own")
    parser.add_argument("--optimizers", nargs="+", choices=list(OPTIMIZERS), default=list(OPTIMIZERS))
    parser.add_argument("--peers", nargs="+", choices=list(SLOW_PEERS), default=list(SLOW_PEERS), help="for slow_peers")
    parser.add_argument("--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32")
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend on each row (default: 3)")
    parser.add_argument("--json", type=Path, default="out/benchmark.json", help="default: %(default)s")
    parser.add_argument("--publish", action="store_true", help="put the tables into docs/, and redraw its chart")
    args = parser.parse_args()
    if args.publish and (args.dtype != "float32" or args.workloads or args.optimizers != list(OPTIMIZERS)):
        parser.error("--publish replaces whole tables, so it takes no --dtype, --workloads or --optimizers")

    setup = {"fusestep": fusestep.__version__, "torch": torch.__version__, "threads": torch.get_num_threads()}
    setup |= {"dtype": args.dtype, "seconds": args.seconds}
    print(", ".join(f"{key} {value}" for key, value in setup.items()))
    args.dtype = getattr(torch, args.dtype)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    tables: dict[str, Table] = {}
    for number, name in enumerate(args.tables, 1):
        tables[name] = []
        for row in TABLES[name](args):
            tables[name].append(row)
            print(f"[{number}/{len(args.tables)} {name}] {', '.join(row)}", file=sys.stderr, flush=True)
        print(f"\n{TABLES[name].__doc__}\n\n{markdown(tables[name])}", flush=True)
        records = {key: [dict(zip(table[0], row, strict=True)) for row in table[1:]] for key, table in tables.items()}
        args.json.write_text(json.dumps({"setup": setup, "tables": records}, indent=1, ensure_ascii=False), "utf-8")
    if args.publish:
        publish(tables)


if __name__ == "__main__":
    main()
