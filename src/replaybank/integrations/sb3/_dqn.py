"""DQN with prioritized replay, and with demonstrations DQfD's losses."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from torch.nn import functional

from replaybank._batch import Batch
from replaybank._errors import InputError, InputTypeError
from replaybank._sampling.mix import samplers_of
from replaybank._sampling.selectors import Prioritized
from replaybank.integrations.sb3._buffers import ReplayBuffer


class PrioritizedDQN(DQN):
    """SB3's DQN, with importance weights and priorities written back.

    With `demos` in `replay_buffer_kwargs` it has DQfD's parts: one priority distribution over both
    sources, double Q-learning, and the margin loss. The model's `n_steps` and `gamma` reach the
    buffer, and with `n_steps > 1` the loss has both a 1-step and an n-step term.

    The defaults are not the DQfD paper's, which are `n_steps=10`, `alpha=0.4`, `beta=0.6`,
    `pretrain_steps=750_000`, an exploration rate of 0.01, and an L2 penalty of 1e-5.

    Args:
        alpha, epsilon, demo_epsilon: as for `Prioritized` and `dqfd`.
        beta, final_beta: the importance exponent moves from one to the other during `learn`.
        margin, margin_weight: how far a demonstrated action's value is held above the others'.
        pretrain_steps: updates on the demonstrations alone, before the first `learn` takes a step.
    """

    replay_buffer: ReplayBuffer

    def __init__(
        self,
        *arguments: Any,
        alpha: float = 0.6,
        beta: float = 0.4,
        final_beta: float = 1.0,
        epsilon: float = 1e-3,
        demo_epsilon: float = 1.0,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        pretrain_steps: int = 0,
        **options: Any,
    ) -> None:
        self.alpha, self.beta, self.final_beta = alpha, beta, final_beta
        self.epsilon, self.demo_epsilon = epsilon, demo_epsilon
        self.margin, self.margin_weight, self.pretrain_steps = margin, margin_weight, pretrain_steps
        super().__init__(*arguments, **options)

    def _setup_model(self) -> None:
        self.replay_buffer_class: Any = self.replay_buffer_class or ReplayBuffer
        if not issubclass(self.replay_buffer_class, ReplayBuffer):
            raise InputTypeError("PrioritizedDQN needs one of replaybank's replay buffer classes")
        given: dict[str, Any] = self.replay_buffer_kwargs
        n_steps: int = self.n_steps
        priorities = {
            "alpha": self.alpha,
            "epsilon": self.epsilon,
            "demo_epsilon": self.demo_epsilon,
        }
        defaults = {"n_steps": n_steps, "gamma": self.gamma, "demo_share": None}
        # SB3 would warn that it ignores n_steps, which is passed on here.
        self.replay_buffer_kwargs: dict[str, Any] = {**defaults, "priorities": priorities, **given}
        self.n_steps: int = 1
        try:
            super()._setup_model()
        finally:
            self.replay_buffer_kwargs, self.n_steps = given, n_steps

    def _setup_learn(self, *arguments: Any, **options: Any) -> Any:
        result = super()._setup_learn(*arguments, **options)
        if self._n_updates == 0 and self.replay_buffer.demos is not None:
            period = max(1, self.target_update_interval)
            for done in range(0, self.pretrain_steps, period):
                self.train(min(period, self.pretrain_steps - done), self.batch_size)
                self.q_net_target.load_state_dict(self.q_net.state_dict())
        return result

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take these gradient steps, and write each batch's errors back as priorities."""
        if not isinstance(samplers_of(self.replay_buffer.source)[0].select, Prioritized):
            raise InputError("this replay buffer was made without priorities, by another algorithm")
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        remaining = min(max(self._current_progress_remaining, 0.0), 1.0)
        beta = self.final_beta + (self.beta - self.final_beta) * remaining
        losses = [self._learn_from_a_batch(batch_size, beta) for _ in range(gradient_steps)]
        self._n_updates: int = self._n_updates + gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)

    def _learn_from_a_batch(self, batch_size: int, beta: float) -> float:
        replay, normalizer = self.replay_buffer, self._vec_normalize_env
        batch = replay.draw(batch_size, normalizer, beta)
        horizons = [replay.as_samples(batch, normalizer)]
        if "one_step" in batch:
            nearest = Batch(batch.one_step, obs=batch.obs, action=batch.action)
            horizons.insert(0, replay.as_samples(nearest, normalizer))
        values, actions = self.q_net(horizons[0].observations), horizons[0].actions.long()
        taken = values.gather(1, actions)
        targets = [self._target(samples) for samples in horizons]
        losses: Any = sum(
            functional.smooth_l1_loss(taken, target, reduction="none") for target in targets
        )
        if replay.demos is not None:
            margins = torch.full_like(values, self.margin).scatter(1, actions, 0)
            shortfall = (values + margins).amax(1, keepdim=True) - taken
            losses = losses + self.margin_weight * self._column(batch.source == 0) * shortfall
        loss = (self._column(batch.weight) * losses).mean()
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        replay.source.update_priorities(batch.id, taken - targets[0])
        return float(loss.detach())

    def _target(self, samples: Any) -> Any:
        with torch.no_grad():
            values = self.q_net_target(samples.next_observations)
            chooser = (
                values
                if self.replay_buffer.demos is None
                else self.q_net(samples.next_observations)
            )
            best = values.gather(1, chooser.argmax(1, keepdim=True))
            discounts = self.gamma if samples.discounts is None else samples.discounts
            return samples.rewards + (1 - samples.dones) * discounts * best

    def _column(self, values: np.ndarray) -> Any:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)[:, None]
