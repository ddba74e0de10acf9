"""TensorDictReplay inside TorchRL's own collectors, estimators and trainers."""

import pytest
import torch
from helpers import buffer_of
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data.postprocs import MultiStep
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.objectives.value import TD1Estimator
from torchrl.trainers.algorithms import DQNTrainer

from replaybank import (
    Buffer,
    Episode,
    Initial,
    InputError,
    Prioritized,
    ReplayWarning,
    Sampler,
    Sequence,
    Timesteps,
    Transition,
)
from replaybank.integrations.torchrl import TensorDictReplay


def cartpole():
    return GymEnv("CartPole-v1")


@pytest.mark.filterwarnings("ignore:DQNTrainer is an experimental", "ignore::FutureWarning")
def test_an_algorithms_trainer_learns_from_it():
    env, buffer = cartpole(), Buffer(99)
    sampler = Sampler(buffer, Prioritized(), Transition(3, 0.99), seed=0)
    actor = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=env.action_spec)
    loss = DQNLoss(actor, action_space=env.action_spec)
    DQNTrainer(
        collector=Collector(env, actor, frames_per_batch=20, total_frames=40),
        total_frames=40,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=TensorDictReplay(buffer, sampler, batch_size=8),
        target_net_updater=SoftUpdate(loss, eps=0.9),
        progress_bar=False,
        enable_logging=False,
    ).train()
    assert len(buffer) == 40 and sampler.sample(64).weight.std() > 0


@pytest.mark.parametrize("whole_batches", [False, True])
def test_a_collector_writes_to_it_with_a_stream_for_each_environment(whole_batches):
    replay = TensorDictReplay(buffer := Buffer(99))
    options = {"replay_buffer": replay, "extend_buffer": whole_batches}
    list(Collector(SerialEnv(2, cartpole), frames_per_batch=20, total_frames=40, **options))
    steps = buffer.read(fields=["stream", "truncated"])
    assert sorted(steps.stream) == [0] * 20 + [1] * 20 and not steps.truncated.any()


def test_steps_that_are_folded_already_are_refused():
    steps = Collector(cartpole(), frames_per_batch=9, total_frames=9, postproc=MultiStep(0.9, 3))
    with pytest.raises(InputError, match="MultiStep"):
        TensorDictReplay(Buffer(9)).extend(next(iter(steps)))


@pytest.mark.parametrize("view", [Sequence(3), Episode()])
def test_an_estimator_sums_a_sequence_along_its_time(view):
    buffer = buffer_of(3, 3)
    batch = TensorDictReplay(buffer, Sampler(buffer, view=view)).sample(5)
    targets = TD1Estimator(gamma=0.5, value_network=None).value_estimate(
        batch, next_value=torch.zeros(5, 3, 1)
    )
    assert targets[..., 0].tolist() == [[1.75, 1.5, 1]] * 5


def test_no_estimate_runs_on_into_padding():
    buffer = buffer_of(1, end=None)
    batch = TensorDictReplay(buffer, Sampler(buffer, view=Sequence(3, pad="edge"))).sample(1)
    targets = TD1Estimator(gamma=0.5, value_network=None).value_estimate(
        batch, next_value=torch.full((1, 3, 1), 10.0)
    )
    assert targets[0, 0] == 6


@pytest.mark.parametrize("obs_steps", [None, 1])
def test_a_sequences_priority_is_the_largest_error_among_its_real_steps(obs_steps):
    buffer = buffer_of(1, 2)
    view = Sequence(2, pad="zeros", obs_steps=obs_steps)
    sampler = Sampler(buffer, Prioritized(1, 1, 0), view, seed=0)
    replay = TensorDictReplay(buffer, sampler)
    batch = replay.sample(50)
    replay.update_tensordict_priority(batch.set("td_error", torch.tensor([[1.0, -4.0]] * 50)))
    drawn = sampler.sample(50)
    assert (drawn.weight == 1 - 0.75 * (drawn.id == 1)).all()


def test_done_as_terminated_warns_but_terminations_and_a_trainers_marks_do_not():
    def episode(start, truncated):
        obs, done = start + torch.arange(3.0)[:, None], torch.arange(3)[:, None] == 2
        flags = {"done": done, "terminated": done, "truncated": torch.tensor(truncated)[:, None]}
        following = {"observation": obs + 1, "reward": obs, **flags}
        return TensorDict({"observation": obs, "action": obs, "next": following}, [3])

    def play(first, others):
        replay = TensorDictReplay(Buffer(99))
        for e in range(20):
            replay.extend(episode(10 * e, others if e else first))

    play([False] * 3, [False] * 3)
    play([True, False, False], [False, False, True])
    with pytest.warns(ReplayWarning, match="with terminated set"):
        play([False, False, True], [False, False, True])


@pytest.mark.parametrize("view", [Transition(), Sequence(2), Episode()])
def test_labels_are_repeated_along_time_and_text_is_kept(view):
    buffer = buffer_of(2, 2)
    buffer.label([0, 2], task=["lift", "push"], context=[[1, 2], [3, 4]])
    sampler = Sampler(buffer, view=view, fields=["*", "task", "context"], seed=0)
    steps = TensorDictReplay(buffer, sampler).sample(8).reshape(-1)
    found = {(int(step["index"]) // 2, step["task"], *step["context"].tolist()) for step in steps}
    assert found == {(0, "lift", 1, 2), (1, "push", 3, 4)}


def test_next_fields_go_under_next_and_timesteps_are_refused():
    buffer = Buffer(9)
    for t in range(2):
        buffer.add(t, t + 1, 0.0, t + 1, t == 1, False, legal=t + 7)
    view = Transition(2, 0.9, one_step=True, chunk=True, next_fields=["legal"])
    data = TensorDictReplay(buffer, Sampler(buffer, view=view, where=Initial())).sample(1)
    assert data["action"].tolist() == [[1, 2]] and data["legal"] == 7
    assert data["next", "legal"] == 0 and data["one_step", "next", "legal"] == 8
    with pytest.raises(InputError, match="Timesteps with the one that led there"):
        TensorDictReplay(buffer, Sampler(buffer, view=Timesteps(2)))
