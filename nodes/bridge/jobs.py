"""Which conditioning and step one of ComfyUI's forwards belongs to, and so which approximations it uses."""

from typing import Any

from torch import Tensor

from ...dist_backend.errors import InputError
from ...dist_backend.planning.approximations import Approximations
from ...dist_backend.pool.engine_session import Shortcuts

# Our keys in `transformer_options`: each `StepCache` by its method, and fast attention's (window, methods by step).
# While fast attention is being calibrated, it has no methods.
STEP_CACHES = "parallel_dit_step_caches"
FAST_ATTENTION = "parallel_dit_fast_attention"


def step_of(sigma: Tensor, schedule: Tensor) -> int:
    """The sampler's step that a noise level belongs to."""
    reached = int((schedule.to(sigma.device) >= sigma.flatten()[0] * (1 - 1e-4)).sum())
    return max(0, min(reached, len(schedule) - 1) - 1)


def shortcuts_for(options: dict[str, Any], *marks: object) -> Shortcuts:
    """Calls that differ in their `marks` keep separate caches."""
    is_lossy = STEP_CACHES in options or FAST_ATTENTION in options
    if is_lossy and options.get("context_window") is not None:
        raise InputError(
            "Parallel DiT does not support context windows under a step cache or fast attention, which would keep its "
            "state for every window. Remove one of the two."
        )
    if not {"uuids", "sigmas", "sample_sigmas"} <= set(options):
        if is_lossy:
            raise InputError(
                "This sampler does not say which step it is at, which a step cache needs. Remove the cache."
            )
        return Shortcuts()
    step, steps = step_of(options["sigmas"], options["sample_sigmas"]), len(options["sample_sigmas"]) - 1
    approximations = None
    if FAST_ATTENTION in options:
        window, methods = options[FAST_ATTENTION]
        rows = list(options.get("cond_or_uncond", ()))
        half = rows.index(0) if sorted(rows) == [0, 1] else None
        approximations = Approximations(window=window, methods=methods[step] if methods else methods, prompt_half=half)
    # ComfyUI gives each conditioning a new uuid for each run.
    name = repr((options["uuids"], *marks))
    if approximations and approximations.methods is None:
        return Shortcuts(f"calibrating {name}", step, approximations)
    for cache in options.get(STEP_CACHES, {}).values():
        approximations = cache.at(step, steps, approximations)
    return Shortcuts(name, step, approximations)
