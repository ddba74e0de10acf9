"""A folder of files that each hold many episodes, as a suite of LIBERO's tasks does."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from replaybank._errors import FormatError
from replaybank._formats.arrays import release
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.reopening import Keys, Origin, Reopener, blaming
from replaybank._formats.containers.stored_rows import Held
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, get_at

Matches: TypeAlias = Callable[[Container, ReadOptions], bool]
Read: TypeAlias = Callable[[Container, ReadOptions], EpisodeList]
_MOST_OPEN = 16


def holds(matches: Matches, container: Container, options: ReadOptions) -> bool:
    """Whether it is a folder whose first file that opens is of that format."""
    files = None if container.kind else container.episode_files
    for path in files.files if files and (options.format or files.outnumber_tables) else ():
        with ExitStack() as stack, suppress(FormatError):
            if not (file := container.open(path, stack)).members:
                continue
            with suppress(FormatError):  # a doubt, which leaves each file an episode
                return matches(file, options.quiet())
            break
    return False


def read(matches: Matches, read: Read, container: Container, options: ReadOptions) -> EpisodeList:
    """All the files' episodes. A file that does not open counts as one, which cannot be read."""
    assert container.episode_files is not None
    paths, quiet, matched = container.episode_files.files, options.quiet(), set[Path]()
    if len(paths) == 1:
        return read(container.open(paths[0]), options)

    def episodes_in(path: Path, options: ReadOptions, stack: ExitStack) -> EpisodeList:
        file = container.open(path, stack)
        if path not in matched and not matches(file, quiet):
            raise FormatError("the layout is not that of the folder's other files; move it away")
        matched.add(path)
        return read(file, options)

    @functools.lru_cache(_MOST_OPEN)
    def opened(path: Path) -> Held:
        return Held(lambda stack: functools.cache(episodes_in(path, quiet, stack).arrays))

    def reopen(path: Path, at: int, stack: ExitStack, keys: Keys) -> Any:
        with suppress(LookupError, TypeError):  # it has changed
            member = get_at((file := opened(path)).value(at), keys)
            stack.callback(
                lambda _: release(getattr(member, "rows", member)), file
            )  # holds it open
            return member

    def episode(position: int) -> Fields:
        path, at = places[position]
        origin = Origin(
            f"{ids[position]!r} (position {position})", functools.partial(reopen, path, at)
        )
        with blaming(origin.name):
            arrays: Fields = reopener.detached(opened(path).value(at), origin)
        return arrays

    container.stack.callback(opened.cache_clear)
    reopener, places, ids, lists = Reopener(container.stack), [], [], []
    for path in paths:
        names = [path.name]
        with suppress(FormatError), ExitStack() as stack:
            listed = episodes_in(path, options, stack)
            names = [f"{path.name}/{name}" for name in listed.ids]
            lists.append(replace(listed, arrays=episode, splits={}, labels={}, note=None))
        places += [(path, at) for at in range(len(names))]
        ids += names
    if not lists:
        episode(0)  # which raises
    details, info = (_common([getattr(each, key) for each in lists]) for key in ("details", "info"))
    return replace(lists[0], ids=ids, details=details, info=info, must_agree=True)


def _common(said: list[Any]) -> dict[str, Any]:
    """What all the files say alike. Their splits are not kept."""
    same = (key for key, value in said[0].items() if all(s.get(key) == value for s in said))
    return {key: said[0][key] for key in same if key != "splits"}
