"""The warnings for the usual writing mistakes, which native/store/mistakes.h detects."""

from replaybank._errors import warn

_MESSAGES = {
    1: "most steps are being cut off as truncated, because obs is not the stream's previous "
    "next_obs. If several environments or agents write here, give each its own stream= or use "
    "add_vector; otherwise pass the previous next_obs, unchanged, as obs",
    2: "obs and next_obs are the same array, so the earlier observation was lost. The environment "
    "changes its observation in place: copy obs before calling step",
    4: "episodes keep starting at the previous episode's final observation. Either a vector "
    "environment's filler step after a reset is being added (skip it with where=, or use record), "
    "or the reset observation is being passed as next_obs (pass the final observation)",
    8: "most stacks are being stored whole, because next_obs is not obs shifted by one frame, so "
    "frame_stack saves nothing. Check its count, and give the axis as in frame_stack=(4, -1)",
}


def warn_of_mistakes(bits: int) -> None:
    for bit, message in _MESSAGES.items():
        if bits & bit:
            warn(message)
