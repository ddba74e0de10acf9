"""Which steps may be drawn, in terms that cover every view and selector."""

from dataclasses import astuple, dataclass

from replaybank._native import Ring, Selection

UNLIMITED = 2**62


@dataclass(frozen=True)
class Holdback:
    """How many of an episode's last steps a view cannot serve, by how the episode stands.

    "Blind" means that the final observation is unknown. A step that can be served must stay so as
    its episode grows and ends.
    """

    open: int = 0
    truncated: int = 0
    terminated: int = 0
    truncated_blind: int = 0
    terminated_blind: int = 0


@dataclass(frozen=True)
class Rule:
    """Mirrors native/sampling/rule.h."""

    holdback: Holdback = Holdback()
    needs_whole: bool = False
    stride: int = 1
    within: int = UNLIMITED
    newest: int = UNLIMITED
    earliest: int = UNLIMITED

    def selection(self, ring: Ring) -> Selection:
        return Selection(ring, *astuple(self))
