"""Prioritized DQN on CartPole, with TorchRL's collector and loss module."""

import common
import gymnasium as gym
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import replaybank as rb
from replaybank.integrations.torchrl import TensorDictReplay

options = common.parse_options(__doc__, steps=10_000, takes_demos=False)
env = GymEnv("CartPole-v1", categorical_action_encoding=True)
env.set_seed(options.seed)
q = common.network(4, 2, 128)
actor = QValueActor(q, in_keys=["observation"], spec=env.action_spec)
exploration = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=options.steps // 4)
collector = Collector(
    env, TensorDictSequential(actor, exploration), frames_per_batch=100, total_frames=options.steps
)
loss = DQNLoss(actor, action_space="categorical", loss_function="smooth_l1", reduction="none")
targets, optimizer = SoftUpdate(loss, tau=0.03), torch.optim.Adam(loss.parameters(), 2e-3)

buffer = rb.Buffer(100_000)
replay = TensorDictReplay(
    buffer, rb.Sampler(buffer, rb.Prioritized(), seed=options.seed), batch_size=128
)

curve = {}
for steps in collector:
    replay.extend(steps)
    exploration.step(steps.numel())
    for _ in range(30):
        batch = replay.sample()
        weights = batch.pop("priority_weight")
        common.descend(optimizer, (weights * loss(batch)["loss"]).mean())
        replay.update_tensordict_priority(batch)
        targets.step()
    if replay.write_count % (options.steps // common.POINTS) == 0:
        score = common.evaluate(
            gym.make("CartPole-v1"), lambda obs: int(q(torch.tensor(obs)).argmax())
        )
        curve[replay.write_count] = score
collector.shutdown()
common.report({"DQN": curve}, options)
