"""TD3 in the manner of FastTD3, on 256 environments that are stepped as tensors.

As there, batches are large, each environment explores with noise of its own size, and the critics
see more than the policy does. They are plain critics here, not distributional ones. It trains
with scripted demonstrations, and again without.
"""

import copy
from collections.abc import Callable

import torch
from common import descend, network, parse_options, report

import replaybank as rb
from replaybank.integrations.torch import DeviceReplay

ENVS, BATCH, N_STEP, GAMMA, TIME_LIMIT = 256, 1024, 3, 0.95, 40
STEPS = 600  # of every environment, each followed by an update
Obs = dict[str, torch.Tensor]


class Pucks:
    """Each puck earns 1 for slowing to a halt on its goal, and is lost if it leaves the table.

    Only the critics are told its mass. An episode that ends is reset within the step.
    """

    def __init__(self, count: int, seed: int) -> None:
        self.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        self.state, self.time = self.fresh(count), torch.zeros(count)

    def fresh(self, count: int) -> torch.Tensor:
        """Rows of position, velocity, goal and mass."""
        spread = torch.tensor([0.8, 0.8, 0, 0, 0.8, 0.8, 0.3])
        state = spread * (2 * torch.rand(count, 7, generator=self.generator) - 1)
        state[:, 6] += 1
        return state

    def observe(self) -> Obs:
        position, velocity, goal, mass = self.state.split(2, 1)
        seen = torch.cat([position, 5 * velocity, 2 * (goal - position)], 1)
        return {"policy": seen, "critic": torch.cat([seen, mass], 1)}

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, Obs, torch.Tensor, torch.Tensor]:
        """The reward, the observation from before any reset, and the two flags."""
        position, velocity, goal, mass = self.state.split(2, 1)
        velocity += 0.04 * action / mass - 0.1 * velocity
        position += velocity
        self.time += 1
        won = ((goal - position).norm(dim=1) < 0.15) & (velocity.norm(dim=1) < 0.05)
        terminated, truncated = won | (position.abs().amax(1) > 1.5), self.time == TIME_LIMIT
        next_obs, ended = self.observe(), terminated | truncated
        self.state = self.fresh(len(ended)).where(ended[:, None], self.state)
        self.time *= ~ended
        return won.float(), next_obs, terminated, truncated


def play(env: Pucks, policy: Callable[[torch.Tensor], torch.Tensor]) -> tuple:
    """One step of every environment, as `add` takes it."""
    obs = env.observe()
    with torch.no_grad():
        action = policy(obs["policy"]).clamp(-1, 1)
    return obs, action, *env.step(action)


def scripted_demonstrations(seed: int) -> rb.Buffer:
    """A shaky controller's 2,000 steps."""

    def script(obs: torch.Tensor) -> torch.Tensor:
        return 1.5 * obs[:, 4:] - 1.5 * obs[:, 2:4] + 0.5 * torch.randn(len(obs), 2)

    env, buffer = Pucks(10, seed), rb.Buffer(2000)
    for _ in range(200):
        buffer.add_vector(*play(env, script))
    return buffer


class Agent:
    def __init__(self) -> None:
        self.actor = torch.nn.Sequential(network(6, 2), torch.nn.Tanh())
        self.critics = torch.nn.ModuleList([network(7 + 2, 1) for _ in range(2)])
        self.targets = copy.deepcopy(self.critics)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 3e-3, fused=True)

    def learn(self, batch: rb.Batch, with_actor: bool) -> None:
        def values(critics: torch.nn.ModuleList, obs: Obs, action: torch.Tensor) -> torch.Tensor:
            inputs = torch.cat([obs["critic"], action], 1)
            return torch.cat([critic(inputs) for critic in critics], 1)

        with torch.no_grad():
            following = self.actor(batch.next_obs["policy"])
            following = (following + 0.1 * torch.randn_like(following)).clamp(-1, 1)
            value = values(self.targets, batch.next_obs, following).amin(1).clamp(0, 1)
            target = batch.reward + batch.discount * value
        errors = values(self.critics, batch.obs, batch.action) - target[:, None]
        descend(self.critic_optimizer, errors.square().mean())
        if with_actor:
            action = self.actor(batch.obs["policy"])
            gain = values(self.critics, batch.obs, action).amin(1).mean()
            descend(self.actor_optimizer, 0.01 * action.square().mean() - gain)
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


def success_rate(agent: Agent, episodes: int = 1000) -> float:
    """Over each environment's first episode."""
    env, going, wins = Pucks(episodes, seed=10_000), torch.ones(episodes, dtype=torch.bool), 0
    for _ in range(TIME_LIMIT):
        _, _, reward, _, terminated, _ = play(env, agent.actor)
        wins, going = wins + (reward * going).sum(), going & ~terminated
    return float(wins) / episodes


def train(demos: rb.Buffer | None, steps: int, seed: int) -> dict[int, float]:
    env, agent, noise = Pucks(ENVS, seed), Agent(), torch.linspace(0.05, 0.8, ENVS)[:, None]
    device = torch.get_default_device()
    replay = DeviceReplay(
        200 * ENVS, ENVS, device=device, n_step=N_STEP, gamma=GAMMA, demos=demos, seed=seed
    )
    curve = {0: success_rate(agent)}
    for step in range(1, steps + 1):
        replay.add(*play(env, lambda obs: agent.actor(obs) + noise * torch.randn(ENVS, 2)))
        agent.learn(replay.sample(BATCH), with_actor=step % 2 == 0)
        if step in (steps // 4, steps // 2, steps):
            curve[step] = success_rate(agent)
    return curve


def main() -> None:
    options = parse_options(__doc__, steps=STEPS, takes_demos=False)
    torch.set_default_device("cuda" if torch.cuda.is_available() else None)
    demos = scripted_demonstrations(options.seed + 1000)
    curves = {
        "With demonstrations": train(demos, options.steps, options.seed),
        "Without": train(None, options.steps, options.seed),
    }
    report(curves, options)
    for label, curve in curves.items() if options.steps >= STEPS else ():
        assert curve[options.steps] >= curve[0] + 0.8, f"{label}, it has not learned"


if __name__ == "__main__":
    main()
