"""Prints each result beside its targets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """How many times faster than the fastest peer, or how many bytes."""

    floor: float
    goal: float


def verdict(reached_floor: bool, reached_goal: bool) -> str:
    return "goal" if reached_goal else "floor" if reached_floor else "MISSED"


def heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def timings(case: str, microseconds: dict[str, float]) -> None:
    print(f"  {case}: " + ", ".join(f"{name} {us:,.2f}" for name, us in microseconds.items()))


def distance(own: float, limit: float) -> None:
    print(f"      {own / limit:.1f} times the bare gather's time")


def ratio(ratios: dict[str, float], target: Target) -> bool:
    """Judges by the peer that comes closest, and returns whether the floor was reached."""
    peer = min(ratios, key=ratios.__getitem__)
    least = ratios[peer]
    print(
        f"      {least:.1f}x {peer} (floor {target.floor:g}x, goal {target.goal:g}x): "
        + verdict(least >= target.floor, least >= target.goal),
        flush=True,
    )
    return least >= target.floor


def memory(bytes_a_step: dict[str, float], ours: str, target: Target) -> bool:
    own = bytes_a_step[ours]
    print("  " + ", ".join(f"{name} {size:,.1f}" for name, size in bytes_a_step.items()))
    print(
        f"      floor {target.floor:,}, goal {target.goal:,}: "
        + verdict(own <= target.floor, own <= target.goal),
        flush=True,
    )
    return own <= target.floor
