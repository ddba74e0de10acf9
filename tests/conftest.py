import os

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
