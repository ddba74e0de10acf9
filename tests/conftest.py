import os
import signal

from hypothesis import HealthCheck, settings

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

# A background job starts with SIGINT ignored, as would its children, and some tests press Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
