"""Times one worker's share of a step, on a link that costs nothing. The other workers do not exist, and never lag.

It is given a device and the path of a saved call on stdin, and prints the seconds by the number of workers, as JSON.
"""

import gc
import json
import statistics
import sys
import time
from typing import Any

import torch

from ..checkout import find_comfyui
from ..comfyui.engine_rank import EngineRank
from .free_link import FreeLink

_WORKERS = (2, 4, 8)
# The first steps record the blocks.
_UNTIMED, _STEPS = 2, 3


def _load(call: dict[str, Any], device: torch.device) -> Any:
    import comfy.sd
    import comfy.utils
    from comfy.model_patcher import ModelPatcher

    from ...nodes.bridge.files.mapped_weights import MappedWeights, load_mapped

    model = load_mapped(call["model"], {}, is_dynamic=False)
    MappedWeights(model.diffusion_model, is_dynamic=False)
    patcher = ModelPatcher(model, device, torch.device("cpu"))
    lora = call["lora"] and comfy.utils.load_torch_file(call["lora"])
    return comfy.sd.load_lora_for_models(patcher, None, lora, 1.0, 0)[0] if lora else patcher


def _seconds(rank: EngineRank) -> float:
    times = []
    for _ in range(_UNTIMED + _STEPS):
        started = time.perf_counter()
        rank.step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[_UNTIMED:])


def measure(name: str, path: str) -> dict[int, float]:
    sys.path.insert(0, str(find_comfyui()))
    from comfy.cli_args import args

    args.cpu, device = name == "cpu", torch.device(name)
    if not args.cpu:
        torch.cuda.set_device(device)
    # This run's own server has written it, and it may hold ComfyUI's objects.
    call = torch.load(path, map_location=device, weights_only=False)
    patcher, seconds = _load(call, device), {}
    for count in (1, *_WORKERS):
        link = FreeLink(count, device) if count > 1 else None
        seconds[count] = _seconds(EngineRank(patcher, call["args"], call["kwargs"], link))
        gc.collect()
    return seconds


if __name__ == "__main__":
    print(json.dumps(measure(*json.load(sys.stdin))))
