"""A recurrent world model that foresees when CartPole's episodes end, from positions alone.

The velocities are hidden, so the model must remember. Rows run across episodes, and each starts
from the state that an earlier update wrote back, as in DreamerV3.
"""

import common
import gymnasium as gym
import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

import replaybank as rb

WIDTH, LENGTH, ROWS = 32, 12, 64
ENDS_AT = np.float32([2.4, 0.21])  # the cart's position and the pole's angle
PASS_MARK = 0.85


def random_play(episodes: int, seed: int) -> rb.Buffer:
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda obs: obs[::2] / ENDS_AT, gym.spaces.Box(-2, 2, (2,))
    )
    env.action_space.seed(seed)
    buffer = rb.Buffer(100 * episodes, like=env)
    common.evaluate(rb.record(env, buffer), lambda _: env.action_space.sample(), episodes, seed)
    buffer.annotate("state", np.zeros((len(buffer), WIDTH), np.float32))
    return buffer


class WorldModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(3, WIDTH), common.network(WIDTH + 1, 3)

    def forward(self, batch: rb.Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each element: the state before it, and its foreseen obs and logit of termination."""
        action = batch.action[..., None].float()
        seen, state, states = torch.cat([batch.obs, action], -1), batch.state[:, 0], []
        for time in range(seen.shape[1]):
            states.append(state * ~batch.is_first[:, time, None])
            state = self.cell(seen[:, time], states[-1])
        before = torch.stack(states, 1)
        foreseen = self.head(torch.cat([before, action], -1))
        return before, foreseen[..., :2], 10 * foreseen[..., 2]


def f1_score(model: WorldModel, batch: rb.Batch) -> float:
    """The harmonic mean of the precision and the recall of the foreseen terminations."""
    with torch.no_grad():
        foreseen = (model(batch)[2] > 0) & batch.mask & ~batch.is_first
    hits = (foreseen & batch.is_terminal).sum()
    return float(2 * hits / (foreseen.sum() + batch.is_terminal.sum()))


options = common.parse_options(__doc__, steps=1000, takes_demos=False)
buffer, held_out = random_play(1000, 10_000 * options.seed), random_play(300, 10**6)
sampler = rb.Sampler(buffer, view=rb.Timesteps(LENGTH, across_episodes=True), seed=options.seed)
table = held_out.episodes.table()
whole = rb.Timesteps(table.length.max() + 1, pad="zeros")
episodes = rb.Sampler(held_out, view=whole).read(table.first_id).to_torch()

model = WorldModel()
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=options.steps)
curve = {0: f1_score(model, episodes)}
for update in range(1, options.steps + 1):
    batch = sampler.sample(ROWS).to_torch()
    states, obs, logits = model(batch)
    led_to = ~batch.is_first  # nothing before an episode foretells its start
    ends = binary_cross_entropy_with_logits(logits[led_to], batch.is_terminal[led_to].float())
    common.descend(optimizer, ends + 10 * mse_loss(obs[led_to], batch.obs[led_to]))
    schedule.step()
    buffer.update(batch.step_id, state=states.detach())
    if update % max(options.steps // common.POINTS, 1) == 0 or update == options.steps:
        curve[update] = f1_score(model, episodes)

print(f"Untrained: {curve[0]:.2f}")
common.report({"F1 of terminations in held-out episodes": curve}, options)
assert curve[options.steps] > PASS_MARK, f"it is below {PASS_MARK}; train for more --steps"
