"""Runs replaybank beside its peers on one thread. Exits with 1 if a floor is missed."""

import argparse
import importlib
import os
import sys
import warnings

GROUPS = (
    *("speed", "in_loop", "shapes", "growth", "memory", "soak", "processes"),
    *("checkpoints", "loading", "rlds", "training", "sharding", "device"),
)


def main() -> int:
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "false"
    warnings.filterwarnings("ignore", module="torchrl")
    # Imported only now, after the limits.
    groups = [importlib.import_module(f"benchmarks.{name}") for name in GROUPS]
    workloads = {name: run for group in groups for name, run in group.WORKLOADS.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(workloads)}")
    names = parser.parse_args().names or list(workloads)
    for name in set(names) - workloads.keys():
        parser.error(f"no workload {name!r}")
    missed = [name for name in names if not workloads[name]()]
    print(f"\nMissed a floor: {', '.join(missed)}" if missed else "\nEvery floor was reached.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
