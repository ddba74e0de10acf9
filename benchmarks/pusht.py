"""The Push-T example's whole run, beside the same script with tensors that are indexed by hand.

The two run at once, so that a machine's moods hit both alike. It needs the tests' environment:
.venv/bin/python -m benchmarks.pusht PATH/pusht_cchi_v7_replay.zarr [the example's options]
"""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "flow_pusht.py"
START = "for number in range(options.epochs):\n"
LOOP = """\
    for batch in train.epoch(BATCH, number=number, drop_last=True):
        descend(optimizer, flow_loss(batch.to_torch()))
"""
START_BY_HAND = """\
from types import SimpleNamespace
held = demos.read(fields=list(stats))
states, actions = (torch.from_numpy(normalize[name](held[name])) for name in stats)
starts, offsets = torch.from_numpy(train.ids), torch.arange(CHUNK)
"""
LOOP_BY_HAND = """\
    for rows in starts[torch.randperm(len(starts)), None].split(BATCH)[: len(starts) // BATCH]:
        batch = SimpleNamespace(obs=states[rows], action=actions[rows + offsets], size=BATCH)
        descend(optimizer, flow_loss(batch))
"""


def main() -> None:
    script = EXAMPLE.read_text()
    if START not in script or LOOP not in script:
        sys.exit("the example's loop has changed")
    by_hand = script.replace(START, START_BY_HAND + START).replace(LOOP, LOOP_BY_HAND)
    runs = {
        name: subprocess.Popen(
            [sys.executable, "-c", code, *sys.argv[1:]],
            env=os.environ | {"PYTHONPATH": str(EXAMPLE.parent)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, code in (("replaybank", script), ("by hand", by_hand))
    }
    for name, run in runs.items():
        results = run.stdout.read().splitlines()[-2:] if run.stdout else []
        _, status, usage = os.wait4(run.pid, 0)
        if status:
            sys.exit(f"the run of {name} failed")
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{name}: {seconds:.0f} s of processor time. {'. '.join(results)}")


if __name__ == "__main__":
    main()
