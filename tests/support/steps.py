"""A run of forwards on a recorded call, whose latent drifts by more at some steps than at others."""

from comfyui_parallel_dit.dist_backend.models.families.record import PER_STEP_INPUTS
from comfyui_parallel_dit.dist_backend.pool import Job
from comfyui_parallel_dit.dist_backend.protocol.codec import map_leaves

from .models import seeded

DRIFT = (0, 0.002, 0.004, 0.5, 0.502, 0.504)


def drifted(inputs, amount):
    def drift(tensor):
        return tensor + amount * seeded("drift", *tensor.shape)

    return inputs | {name: map_leaves(drift, inputs[name]) for name in ("x", "video") if name in inputs}


def job(inputs, step=0, shortcuts=None, name="prompt"):
    changing = {key: value for key, value in inputs.items() if key in PER_STEP_INPUTS}
    return Job(
        changing, {key: value for key, value in inputs.items() if key not in PER_STEP_INPUTS}, name, step, shortcuts
    )


def run(pool, model, plan, inputs, shortcuts=lambda step: None, drift=DRIFT, patches=None):
    """Every step's outputs, in one list."""
    outputs = []
    for step, amount in enumerate(drift):
        (out,) = pool.call_each(model, plan, [job(drifted(inputs, amount), step, shortcuts(step))], patches)
        outputs += out if isinstance(out, list) else [out]
    pool.rest()
    return outputs
