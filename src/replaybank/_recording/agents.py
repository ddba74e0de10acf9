"""Records PettingZoo environments, with a stream for each agent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from replaybank._nested import Nested
from replaybank._recording.tape import Tape, copied, step_before_reset


@dataclass
class _Move:
    obs: Nested
    action: Nested
    reward: float = 0.0
    info: Mapping[str, Any] | None = None
    intervention: Nested = None


class _Moves:
    """Each agent's latest action, held until what it led to is known."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.waiting: dict[Any, _Move] = {}
        self._open: set[Any] = set()

    def begin(self, agent: Any, obs: Nested, action: Nested, infos: Mapping[Any, Any]) -> None:
        """`infos` are those that this action gave, which the next agent's may wipe out."""
        self._tape.warn_if_copy()
        self.waiting[agent] = move = _Move(obs, action)
        if (intervention := self.intervention(agent, infos)) is not None:
            move.intervention = self._tape.action_taken(action, intervention)

    def intervention(self, agent: Any, infos: Mapping[Any, Any]) -> Nested:
        return self._tape.intervention(infos.get(agent, {}))

    def note(self, rewards: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        for agent, move in self.waiting.items():
            move.reward += float(rewards.get(agent, 0))
            move.info = infos.get(agent, move.info)

    def finish(self, agent: Any, next_obs: Nested, terminated: bool, truncated: bool) -> None:
        """An agent that has not acted since its last step has nothing to add."""
        move, stream = self.waiting.pop(agent, None), self._tape.stream(agent)
        truncated = truncated or (next_obs is None and not terminated)
        if move is not None:
            self._open.add(agent)
            tape, info = self._tape, move.info or {}
            taken = tape.intervention(info) if move.intervention is None else move.intervention
            action = tape.action_taken(move.action, taken)
            step = (move.obs, action, move.reward, next_obs, terminated, truncated)
            tape.buffer.add(*step, stream=stream, **tape.extras(info, taken))
        if (terminated or truncated) and agent in self._open:
            self._open.remove(agent)
            self._tape.buffer.cut(stream)

    def drop_all_but(self, agents: Any = ()) -> None:
        """Agents that are gone without a flag are truncated, with nothing to bootstrap from."""
        for agent in [*self.waiting, *self._open]:
            if agent not in agents:
                self.finish(agent, None, False, True)


class ParallelRecorder(BaseParallelWrapper):
    def __init__(self, env: Any, tape: Tape) -> None:
        super().__init__(env)
        self._moves = _Moves(tape)
        self._obs: dict[Any, Nested] | None = None

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._moves.drop_all_but()
        observations, infos = self.env.reset(seed=seed, options=options)
        self._obs = self._of_agents(observations, self.env.agents)
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> Any:
        if self._obs is None:
            raise step_before_reset()
        kept = {agent: copied("action", actions[agent]) for agent in self._obs if agent in actions}
        result = observations, rewards, terminated, truncated, infos = self.env.step(actions)
        alive = {a for a in self.env.agents if not (terminated.get(a) or truncated.get(a))}
        before, seen = (
            self._obs,
            self._of_agents(observations, {*self._obs, *self._moves.waiting, *alive}),
        )
        self._obs = {agent: obs for agent, obs in seen.items() if agent in alive}
        for agent, action in kept.items():
            self._moves.finish(agent, before[agent], False, False)
            self._moves.begin(agent, before[agent], action, infos)
        self._moves.note(rewards, infos)
        for agent in list(self._moves.waiting):
            if agent in seen or agent not in alive:
                ended = bool(terminated.get(agent))
                timed_out = bool(truncated.get(agent)) or not (ended or agent in alive)
                self._moves.finish(agent, seen.get(agent), ended, timed_out)
        self._moves.drop_all_but(alive)
        return result

    def close(self) -> None:
        self._moves.drop_all_but()
        super().close()

    @staticmethod
    def _of_agents(observations: Mapping[Any, Any], agents: Any) -> dict[Any, Nested]:
        return {
            agent: copied("obs", obs)
            for agent, obs in observations.items()
            if agent in agents and obs is not None
        }


class TurnRecorder(BaseWrapper):
    def __init__(self, env: Any, tape: Tape) -> None:
        super().__init__(env)
        self._moves = _Moves(tape)
        # What each agent whose turn has come observes. Observing twice could give two answers.
        self._seen: dict[Any, tuple[Any, Nested]] | None = None

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._moves.drop_all_but()
        self.env.reset(seed=seed, options=options)
        self._seen = {}

    def observe(self, agent: Any) -> Any:
        if self._seen is None or agent != self.env.agent_selection:
            return self.env.observe(agent)
        return self._look(agent)[0]

    def step(self, action: Any) -> None:
        if self._seen is None:
            raise step_before_reset()
        env = self.env
        agent = env.agent_selection
        acts = agent in env.agents and not self._is_done(agent)
        move = (self._look(agent)[1], copied("action", action)) if acts else None
        # A game whose agents move at once keeps the last round's info until this round is over.
        is_stale = self._moves.intervention(agent, env.infos) is not None
        env.step(action)
        self._seen = {}
        if move:
            self._moves.begin(agent, *move, {} if is_stale else env.infos)
        self._moves.note(env.rewards if move else {}, env.infos)
        # Once the game is over no more rewards can come, and callers may skip the closing turns.
        over = all(self._is_done(other) for other in env.agents)
        for due in list(env.agents) if over else [env.agent_selection]:
            if due in self._moves.waiting:
                flags = bool(env.terminations[due]), bool(env.truncations[due])
                self._moves.finish(due, self._look(due)[1], *flags)
        self._moves.drop_all_but(set(env.agents))

    def close(self) -> None:
        self._moves.drop_all_but()
        super().close()

    def _is_done(self, agent: Any) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _look(self, agent: Any) -> tuple[Any, Nested]:
        """The observation as the environment gave it, and our copy."""
        assert self._seen is not None
        if agent not in self._seen:
            obs = self.env.observe(agent)
            self._seen[agent] = (obs, None if obs is None else copied("obs", obs))
        return self._seen[agent]
