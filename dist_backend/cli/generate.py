"""`parallel-dit generate`."""

import importlib.util
import os
import re
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..errors import InputError
from ..planning.approximations import FastAttention, StepCache
from ..planning.plan import Plan
from ..pool import plan_for
from ..pool.status import Phase
from . import generate_request as request
from . import outputs

_NEEDED = ("transformers", "accelerate")


def run(arguments: Namespace) -> int:
    if int(os.environ.get("LOCAL_WORLD_SIZE") or 1) > 1:
        raise InputError("generate starts its own workers. Run it once, without torchrun.")
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        raise InputError(f'generate needs {", ".join(missing)}. In the pack\'s folder, run: pip install ".[generate]"')
    prompts, compiler = request.prompts_of(arguments), request.compiler_of(arguments)
    lora_files = request.loras_of(arguments)
    fast = FastAttention(arguments.n_calib, arguments.threshold, arguments.window_size)
    captions = request.captions_in(arguments.coco_path) if arguments.coco_path else arguments.prompt
    outputs.require_writable(folder := arguments.output.expanduser())
    plan = replace(plan_for(request.config_of(arguments, torch.cuda.device_count())), compile=compiler)
    # Only now, because importing diffusers takes seconds.
    from ..pipelines import ParallelPipeline, loading, loras

    source = loading.Source(arguments.model, arguments.download_dir, arguments.trust_remote_code)
    kind = loading.pipeline_class(index := source.index(), "image" in prompts)
    call = request.call_of(arguments, prompts, kind.__name__, loading.parameters_of(kind))
    dtype = getattr(torch, arguments.dtype or ("float32" if plan.devices[0] == "cpu" else "bfloat16"))
    request.require_fits(arguments, index)
    merges = [part for name, path, scale in lora_files for part in loras.read(kind, path, scale, name).items()]
    pipeline = loading.load(source, index, kind, dtype, in_memory=[name for name, _ in merges])
    for name, lora in merges:
        loras.merge(getattr(pipeline, name, None), lora)
    stem = re.sub(r"[^\w.-]", "_", Path(arguments.model).absolute().name)[:80]
    cache = StepCache() if arguments.use_fbcache else None
    with ParallelPipeline(pipeline, plan, arguments.use_parallel_vae, cache, lambda: folder, _Phases()) as parallel:
        _save_memory(pipeline, arguments, plan)
        try:
            if arguments.use_fast_attn:
                parallel.calibrate(fast, captions, arguments.use_cache, **call)
            output_type = "latent" if arguments.output_type == "latent" else "pt"
            for seed in dict.fromkeys(arguments.seed):
                for each in parallel(**call, generator=torch.Generator().manual_seed(seed), output_type=output_type)[0]:
                    print(outputs.save(each, arguments.output_type, folder, f"{stem}-seed{seed}", arguments.fps))
        except ValueError as error:
            # diffusers' pipelines refuse their arguments with ValueError.
            raise InputError(f"{kind.__name__} refused: {' '.join(str(error).split())}") from None
    return 0


def _save_memory(pipeline: Any, arguments: Namespace, plan: Plan) -> None:
    from transformers import T5EncoderModel, UMT5EncoderModel

    from ..pipelines.fp8 import to_fp8

    for part in pipeline.components.values():
        if arguments.use_fp8_t5_encoder and isinstance(part, T5EncoderModel | UMT5EncoderModel):
            to_fp8(part)
    if arguments.enable_tiling:
        pipeline.vae.enable_tiling()
    if arguments.enable_slicing:
        pipeline.vae.enable_slicing()
    # The text encoders share a GPU with a worker, so they always leave it when they are done.
    device = plan.local_devices[0] if plan.local_devices else "cuda" if torch.cuda.is_available() else "cpu"
    if plan.offload == "sequential" and device != "cpu":
        pipeline.enable_sequential_cpu_offload(device=device)
    else:
        pipeline.enable_model_cpu_offload(device=device)


class _Phases:
    """Prints each phase once, so that the user knows what the progress bar is waiting for."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, phase: Phase | None) -> None:
        if phase and (text := phase.text.partition(": ")[0]) not in self._said:
            self._said.add(text)
            tqdm.write(text, file=sys.stderr)
