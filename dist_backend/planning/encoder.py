"""Which GPUs a text encoder goes on, so that it displaces the least of the models."""

from collections.abc import Sequence
from typing import NamedTuple

# A text encoder needs this much beside its weights.
ENCODER_ACTIVATIONS = 2**30
# ComfyUI's own GPU also gets the stock VAE and ControlNets, so it must have this much more room than another.
_MAIN_GPU_LEAD = 2**31


class GpuRoom(NamedTuple):
    # The bytes that other programs leave.
    size: float
    has_worker: bool


def freest_gpu(rooms: Sequence[GpuRoom], encoder_bytes: int, main: int) -> int:
    """A GPU with no worker if the encoder fits there, and else the largest."""

    def merit(number: int) -> tuple[bool, float]:
        size, has_worker = rooms[number]
        is_alone = not has_worker and size >= encoder_bytes + ENCODER_ACTIVATIONS
        return is_alone, size - _MAIN_GPU_LEAD * (number == main)

    return max(range(len(rooms)), key=merit)


def encoder_bytes_by_gpu(
    rooms: Sequence[GpuRoom], encoder: float, models: float, main: int, working: float
) -> list[float]:
    """How much of the encoder each GPU takes. It stays on the `main` one unless moving it helps.

    `models` are the bytes of the workers' weights, and `working` are those that must stay free beside the encoder.
    """
    usable, numbers = [max(0, each.size - working) for each in rooms], range(len(rooms))

    def merit(number: int) -> tuple[int, bool, float]:
        left = (usable[at] - encoder * (at == number) for at in numbers if rooms[at].has_worker)
        is_alone = not rooms[number].has_worker
        return sum(each >= models for each in left) + is_alone, number == main, usable[number]

    fitting = [each for each in numbers if usable[each] >= encoder]
    if usable[main] >= encoder + models * rooms[main].has_worker or sum(usable) < encoder:
        fitting = [main]
    if fitting:
        return [encoder * (each == max(fitting, key=merit)) for each in numbers]
    # Each GPU that takes a part is left with as much room as the others.
    largest = sorted(usable, reverse=True)
    level = max((sum(largest[:count]) - encoder) / count for count in range(1, len(largest) + 1))
    return [max(0, each - level) for each in usable]
