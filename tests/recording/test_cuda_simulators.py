"""Recording simulators whose tensors are on a CUDA device. These skip without one."""

import pytest
import torch

import replaybank as rb
from replaybank.integrations.torch import DeviceReplay

pytest.importorskip("gymnasium", reason="needs gymnasium")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

from recording.simulators import (  # noqa: E402
    MEMBERS,
    IsaacLab,
    ManiSkill,
    RslRl,
    actions,
    assert_true_steps,
)


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@pytest.mark.parametrize("way", ["final", "withheld", "rsl_rl", "to a Buffer"])
def test_a_simulator_is_recorded_without_waiting(way):
    env, steps = IsaacLab("cuda", compute_final_obs=way != "withheld"), actions(30, "cuda")
    on_host = way == "to a Buffer"
    target = rb.Buffer(999) if on_host else DeviceReplay(999, MEMBERS, device="cuda", gamma=0.9)
    (env := rb.record(RslRl(env) if way == "rsl_rl" else env, target)).reset()
    env.step(steps[0])  # which allocates
    torch.cuda.set_sync_debug_mode("default" if on_host else "error")
    try:
        for action in steps[1:]:
            env.step(action)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert assert_true_steps(target, 30 * MEMBERS).next_known.all() == (way != "withheld")


def test_a_simulator_that_is_reset_by_hand():
    target = DeviceReplay(999, MEMBERS, device="cuda", gamma=0.9)
    (env := rb.record(ManiSkill("cuda"), target)).reset()
    for action in actions(30).numpy():
        _, _, terminated, truncated, _ = env.step(action)
        env.reset(options={"env_idx": (terminated | truncated).nonzero()[:, 0]})
    assert_true_steps(target, 30 * MEMBERS)
