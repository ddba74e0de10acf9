import multiprocessing
import os
import random
import re
import secrets
import signal
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from replaybank._system import keeping_priority

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("REPLAYBANK_EXAMPLES", 250)),
    stateful_step_count=40,
)
settings.load_profile("seeded")

# Before any test starts that server, or each of its hundreds of children imports these anew.
multiprocessing.set_forkserver_preload(["numpy", "replaybank"])

# A background job starts with SIGINT ignored, as would its children, and some tests press Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Outside Linux a test is skipped, for this reason, if it fails in this way for want of something.
LACKS = {
    "shared=True needs Linux": r"^shared=True needs Linux",
    "needs fork": r"^cannot find context for 'fork|^module 'os' has no attribute 'fork'",
    "needs POSIX": r"^module '(os|signal)' has no attribute '(mkfifo|setitimer|SIG[A-Z]+\d?)'",
}


def seeded(seed):
    """Seeds what a test has left unseeded. A forked child still gets the system's entropy."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002  (Stable-Baselines3 uses it)
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed)
    sources = {os.getpid(): random.Random(seed).getrandbits}
    np.random.bit_generator.randbits = lambda n: sources.get(os.getpid(), secrets.randbits)(n)


def phase(seed):
    seeded(seed)
    try:
        with keeping_priority():  # tests encode videos of their own
            return (yield)
    except (AttributeError, ValueError) as error:
        for reason, pattern in LACKS.items():
            if sys.platform != "linux" and re.search(pattern, str(error)):
                pytest.skip(reason)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from phase(1))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from phase(2))
