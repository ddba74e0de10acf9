import multiprocessing
import sys

import pytest


@pytest.fixture(autouse=True)
def _linux_only():
    if sys.platform != "linux":
        pytest.skip("shared=True needs Linux")


@pytest.fixture
def start():
    """Starts processes, and kills any that a failed test leaves behind."""
    processes = []

    def started(target, *arguments, method="forkserver", **keywords):
        context = multiprocessing.get_context(method)
        processes.append(context.Process(target=target, args=arguments, kwargs=keywords))
        processes[-1].start()
        return processes[-1]

    yield started
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def run(start):
    def finished(*arguments, **keywords):
        process = start(*arguments, **keywords)
        process.join(120)
        assert process.exitcode == 0

    return finished
