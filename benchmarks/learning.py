"""Runs each example with three seeds, two at a time, and prints and plots what they reach.

It needs the tests' environment and public data: .venv/bin/python -m benchmarks.learning DATA
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

ROOT, SEEDS = Path(__file__).parent.parent, (0, 1, 2)
# By script: its data, and the plot's axes.
EXAMPLES = {
    "hindsight_sb3": (None, "environment steps", "success rate"),
    "sqil_sb3": ("imitation/cartpole-npz/final.npz", "environment steps", "return"),
    "dqfd_sb3": ("sb2-gail/cartpole/expert_cartpole.npz", "environment steps", "return"),
    "offline_bppo": ("sb2-gail/pendulum/expert_pendulum.npz", "updates", "return"),
    "inverse_rl": ("sb2-gail/cartpole/expert_cartpole.npz", "environment steps", "return"),
    "multi_agent_ppo": (None, "iterations", "return of an agent"),
    "dqn_torchrl": (None, "environment steps", "return"),
}


def run(name: str, seed: int, data: Path) -> tuple[dict[str, dict[str, float]], float]:
    demos = ["--demos", data / EXAMPLES[name][0]] if EXAMPLES[name][0] else []
    with tempfile.TemporaryDirectory() as folder:
        curves, start = Path(folder, "curves.json"), time.perf_counter()
        script = [sys.executable, ROOT / "examples" / f"{name}.py", "--seed", str(seed)]
        subprocess.run([*script, "--curves", curves, *demos], check=True, stdout=subprocess.DEVNULL)
        return json.loads(curves.read_text()), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public datasets")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "learning.png")
    options = parser.parse_args()
    figure = Figure(figsize=(13, 6), layout="constrained")
    with ThreadPoolExecutor(2) as pool:
        jobs = {name: [pool.submit(run, name, s, options.data) for s in SEEDS] for name in EXAMPLES}
        for place, (name, own) in enumerate(jobs.items(), 1):
            runs, seconds = zip(*(job.result() for job in own), strict=True)
            print(f"{name}, at most {max(seconds):.0f} s a run")
            axes = figure.add_subplot(
                2, 4, place, title=name, xlabel=EXAMPLES[name][1], ylabel=EXAMPLES[name][2]
            )
            for label, curve in runs[0].items():
                points = [[curves[label][x] for curves in runs] for x in curve]
                low, middle, high = (list(map(f, points)) for f in (min, statistics.median, max))
                print(f"  {label}: {middle[-1]:.2f} ({low[-1]:.2f} to {high[-1]:.2f})", flush=True)
                axes.plot(list(map(int, curve)), middle, label=label)
                axes.fill_between(list(map(int, curve)), low, high, alpha=0.2)
            axes.legend(fontsize="small")
    figure.savefig(options.plot, dpi=80)


if __name__ == "__main__":
    main()
