"""A buffer done the slow and obvious way: every step ever added, as a dict."""

from replaybank._nested import leaves


def same(a, b):
    return all(x.tobytes() == y.tobytes() for x, y in zip(leaves(a), leaves(b), strict=True))


class ModelBuffer:
    def __init__(self, capacity):
        self.capacity = capacity
        self.steps = []  # by id
        self.episodes = []  # lists of steps
        self.open = {}  # by stream
        self.cleared_below = 0
        self.annotated = ()
        self.labels = {}  # by name, and then by episode

    @property
    def held(self):
        return self.steps[max(len(self.steps) - self.capacity, self.cleared_below) :]

    def holds(self, step):
        return bool(self.held) and step["id"] >= self.held[0]["id"]

    def add(self, obs, action, reward, next_obs, terminated, truncated, stream, **extras):
        if stream in self.open and not same(self.open[stream][-1]["next_obs"], obs):
            self.cut(stream)
        if stream not in self.open:
            self.open[stream] = []
            self.episodes.append(self.open[stream])
        episode = self.open[stream]
        step = {
            "id": len(self.steps),
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": obs if next_obs is None else next_obs,
            "next_known": next_obs is not None,
            "terminated": terminated,
            "truncated": truncated and not terminated,
            "episode": episode[0]["episode"] if episode else len(self.episodes) - 1,
            "t": len(episode),
            "stream": stream,
            **extras,
        }
        episode.append(step)
        self.steps.append(step)
        if terminated or truncated:
            del self.open[stream]
        return step["id"]

    def cut(self, stream=None):
        for name in list(self.open) if stream is None else {stream} & self.open.keys():
            self.open.pop(name)[-1]["truncated"] = True

    def clear(self):
        self.cleared_below = len(self.steps)
        self.open.clear()
        self.labels = {}

    def episode_of(self, step):
        return self.episodes[step["episode"]]

    def ahead(self, step, k):
        return self.episode_of(step)[: step["t"] + k + 1][-1]

    def value(self, step, name):
        """Of a field or a label; None if the step lacks it."""
        return step.get(name, self.labels.get(name, {}).get(step["episode"]))

    def finished(self, episode):
        return episode[-1]["terminated"] or episode[-1]["truncated"]

    def whole_episodes(self):
        return [e for e in self.episodes if self.finished(e) and self.holds(e[0])]
