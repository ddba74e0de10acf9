"""The ways in which a file's rows can hold steps.

A format only says which order it has, `rows=` overrides that, and `shift_rows` makes the steps.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RowOrder:
    """What a row holds beside its observation. The name has the parts in the order of time."""

    name: str
    action_led_here: bool = False  # or else it was taken here
    reward_on_arriving: bool = False  # or else it is for the action taken here
    spare_row: bool = False  # whether an episode of T steps has T + 1 rows


STEPS = RowOrder("obs-action-reward")
FINAL_ROW = RowOrder("obs-action-reward+final", spare_row=True)
REWARD_FIRST = RowOrder("reward-obs-action", reward_on_arriving=True, spare_row=True)
ACTION_FIRST = RowOrder("action-reward-obs", action_led_here=True, reward_on_arriving=True)
DUMMY_ROW = RowOrder("dummy+action-reward-obs", True, True, spare_row=True)
ROW_ORDERS = {
    order.name: order for order in (STEPS, FINAL_ROW, REWARD_FIRST, ACTION_FIRST, DUMMY_ROW)
}
