"""Times fusestep beside PyTorch's own paths, and prints Markdown tables. Ratios above 1 favour fusestep."""

import argparse

import torch

import fusestep
from benchmarks.contenders import OPTIMIZERS
from benchmarks.tables import TABLES
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, choices in (("--tables", TABLES), ("--workloads", WORKLOADS), ("--optimizers", OPTIMIZERS)):
        parser.add_argument(flag, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32")
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend on each row (default: 3)")
    args = parser.parse_args()
    print(
        f"fusestep {fusestep.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads, {args.dtype}"
    )
    args.dtype = getattr(torch, args.dtype)
    for name in args.tables:
        print(f"\n{TABLES[name].__doc__}\n")
        for number, row in enumerate(TABLES[name](args)):
            print("| " + " | ".join(row) + " |", flush=True)
            if number == 0:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
