"""Random samplings through a real server, each with the stock loader and with ours.

    python tests/differential.py --draws 2000

A draw's number seeds its model, sizes, dtype, weight scale, conditioning, nodes and split. `--first N --draws 1`
repeats one. With `--patches`, it seeds a patch from `support/drawn_patches.py` instead.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace

import torch

from support import drawn_patches
from support.cases import AXES, CASES, SPLITS, SWAPS, TOLERANCE, Case, distance
from support.comfy import FP32, PromptError, Server
from support.loras import lora
from support.models import weights, write_model
from support.nodes import NODES, NODES_OF
from support.workflow import STOCK, Workflow, host_is_old, host_lacks

EXACT_STAGES = {"pipefusion_parallel_degree": 2, "warmup_steps": 9}
ROWS_IN_STAGES = {"pipefusion_parallel_degree": 2, "num_pipeline_patch": 1}
# By the number of workers.
CONFIGS = {
    1: [SPLITS["one_worker"], SPLITS["one_worker"] | {"offload": "sequential"}],
    2: [
        {},
        *(AXES[axis] for axis in AXES if axis != "pipefusion"),
        EXACT_STAGES,
        AXES["ulysses"] | {"fsdp_degree": 2},
        *SWAPS.values(),
        ROWS_IN_STAGES,
    ],
    3: [SPLITS["ulysses3"], SPLITS["ring3"]],
    4: [SPLITS["ulysses2_ring2"], SPLITS["cfg_ring2"], AXES["ulysses"] | AXES["tensor"], AXES["ring"] | EXACT_STAGES],
}
METHODS = ("offset", "index", "uxo", "index_timestep_zero", "negative_index")
# Two half-precision results whose rounding errors are alike in size are each this much or less of the other's.
HALF_RATIO = 2


# By how their tiny models' names begin. The first that matches is used.
_MODELS = {
    "Wan VACE": "wan_vace",
    "Wan Animate": "wan_animate",
    "Wan": "wan",
    "Flux.2": "flux2",
    "Flux.1": "flux",
    "Qwen-Image 2.1": "qwen21",
    "Qwen-Image": "qwen",
    "LTX-Video": "ltx_video",
    "LTX-2": "ltx2",
    "MiniMax H3": "minimax",
    "Z-Image": "z_image",
    "Krea 2": "krea",
    "HunyuanVideo": "hunyuan",
    "SD3": "sd3",
    "Chroma": "chroma",
    None: "",
}


@dataclass(frozen=True)
class Draw:
    number: int
    name: str
    case: Case
    workers: int
    config: dict
    dtype: str | None
    scale: float
    lora_kind: str | None
    # Picks one of the nodes that reach inside its model, if it is below 1.
    node: float
    sampling: dict

    def __str__(self):
        extras = {name: getattr(value, "shape", type(value).__name__) for name, value in self.case.extras.items()}
        masks = [tuple(each.shape) for each in self.case.mask or ()]
        facts = vars(self) | {"case": (self.case.shapes, self.case.text_tokens, extras, masks)}
        return ", ".join(f"{name} {value}" for name, value in facts.items())


def draw(number):
    rng = random.Random(number)
    torch.manual_seed(number)
    # Encoding one face takes as long as ten draws.
    name = rng.choice([name for name, case in CASES.items() if case.has_bf16 and not host_lacks(name)])
    workers = rng.choices(list(CONFIGS), (2, 6, 1, 2))[0]
    # CogVideoX starts at a sigma of thousands. Euler's step subtracts two latents of that size, so the last bit of
    # either is 3e-4 of the result, in stock too. This sampler takes no such difference.
    sampler = {"sampler_name": "dpmpp_2m"} if name.startswith("cogvideox") else {}
    return Draw(
        number,
        name,
        _with_conditioning(rng, _resized(rng, CASES[name])),
        workers,
        rng.choice(CONFIGS[workers]),
        rng.choice([None] * 5 + ["bf16", "fp16"]),
        rng.choice([1, 1, 0.3, 1.7]),
        rng.choice([None] * 8 + ["kohya", "lokr"]),
        rng.uniform(0, 3),
        {"seed": number, "steps": rng.choice([1, 2]), "cfg": rng.choice([1, 3]), "denoise": rng.choice([1, 0.6])}
        | sampler,
    )


def _resized(rng, case):
    """Whatever has the latent's frames, height or width follows it."""
    old = case.shapes[0]
    batch = 1 if case.model.startswith("minimax") else rng.choice([1, 1, 2])
    if {"keyframe_idxs", "minimax_keyframes", "camera_conditions"} & set(case.extras):
        return replace(case, shapes=tuple((batch, *shape[1:]) for shape in case.shapes))
    is_even = not any(side % 2 for side in old[-2:])
    low, high = (34, 44) if case.model.startswith("pixart") else (2, 14)
    sides = [rng.randrange(low, high + 1, 1 + is_even) for _ in range(2)]
    if len(old) == 5:
        sides.insert(0, 1 if old[2] == 1 else rng.choice([2, 7, 12]) if "minimax" in case.model else rng.randint(1, 5))

    def follow(value):
        if isinstance(value, list):
            return list(map(follow, value))
        if not torch.is_tensor(value) or value.ndim != len(old) or value.shape[-2:] != old[-2:]:
            return value
        size = sides if value.shape[2:] == old[2:] else (value.shape[2], *sides[1:])
        return torch.nn.functional.interpolate(value, size)

    shapes = (batch, old[1], *sides), *((batch, *shape[1:]) for shape in case.shapes[1:])
    extras = {name: follow(value) for name, value in case.extras.items()}
    return replace(case, shapes=shapes, extras=extras, mask=follow(case.mask))


def _with_conditioning(rng, case):
    tokens = [rng.choice([1, 2, 7, 31, 32, 33]) for _ in range(2)]
    if rng.random() < 0.6:
        tokens[1] = tokens[0]
    if "minimax_token_tags" in case.extras:
        tokens = case.text_tokens
    kept = {name: value for name, value in case.extras.items() if rng.random() < 0.85 or name == "pooled_output"}
    extras, negative = kept | {name: value for name, value in _offers(rng, case).items() if rng.random() < 0.25}, {}
    if "attention_mask" in extras:
        extras["attention_mask"], negative["attention_mask"] = (
            (torch.arange(count) <= rng.randrange(count)).long()[None] for count in tokens
        )
    mask = case.mask
    if "keyframe_idxs" not in case.extras and rng.random() < 0.3:
        mask = [_mask(rng, (shape[0], 1, *shape[2:])) for shape in case.shapes]
    return replace(case, extras=extras, negative=negative, text_tokens=tuple(tokens), mask=mask)


def _offers(rng, case):
    """Conditioning that stock nodes can give this model, whether or not it reads it."""
    _, channels, *sides = case.shapes[0]
    offers = {"guidance": rng.choice([0.0, 1.0, 4.0])}
    if case.model.startswith("wan"):
        offers["clip_vision_output"] = torch.randn(1, rng.randint(1, 9), 1280)
        offers["reference_latents"] = [torch.randn(1, channels, 1, *sides[1:])]
    if case.model.startswith(("flux", "qwen", "krea", "chroma")):
        shapes = [(1, channels, *[1] * (len(sides) - 2), rng.randint(2, 9), rng.randint(2, 9)) for _ in range(3)]
        offers["reference_latents"] = [torch.randn(shape) for shape in shapes[: rng.randint(1, 3)]]
        offers["reference_latents_method"] = rng.choice(METHODS)
    if case.model.startswith(("qwen", "hunyuan", "ltx_video", "z_image")):
        offers["attention_mask"] = True
    if case.model.startswith("hunyuan"):
        offers["guiding_frame_index"] = rng.randrange(3)
    if case.model.startswith("ltx"):
        offers["frame_rate"] = rng.choice([8, 23.976, 60])
    return offers


def _mask(rng, shape):
    by_frame = torch.rand(*shape[:3], *[1] * (len(shape) - 3)).expand(shape)
    only_first_by_frame = torch.cat([by_frame[:1], torch.rand(shape)[1:]])
    kinds = torch.rand(shape), torch.rand(shape).round(), by_frame, only_first_by_frame, torch.full(shape, 0.9995)
    return rng.choice(kinds).contiguous()


def _file(server, model, scale):
    """The blocks' matrices are multiplied by `scale`."""
    path = server.models / f"{model}_times_{scale}.safetensors"
    if not path.exists():
        in_blocks = re.compile(r"(blocks|layers|refiner)\.\d+\..*weight")
        tensors = weights(model)
        scaled = {name: each * scale for name, each in tensors.items() if each.ndim == 2 and in_blocks.search(name)}
        write_model(model, path, tensors | scaled)
    return path


def _sample(server, each, config, dtype):
    path = _file(server, each.case.model, each.scale)
    flow = Workflow(server, each.case, config, path.name)
    if dtype:
        flow.patch("ModelComputeDtype", dtype=dtype)
    if each.lora_kind:
        file = server.folder / "models" / "loras" / f"{each.case.model}_{each.lora_kind}.safetensors"
        if not file.exists():
            file.with_name(server.lora_file(lora(each.case.model, each.lora_kind, only=".0."))).rename(file)
        flow.lora(file.name, 0.5)
    model = next(name for name, start in _MODELS.items() if each.case.model.startswith(start))
    if each.node < 1 and (nodes := NODES_OF.get(model)):
        NODES[nodes[int(each.node * len(nodes))]](flow, model)
    return flow.sample(**each.sampling).run()


def _spread(first, second):
    return float(torch.cat([(a - b).flatten() for a, b in zip(first, second, strict=True)]).square().mean().sqrt())


def compare(server, each):
    """What came of a draw. A difference begins with "DIFFERS"."""
    if each.case.model.startswith(("minimax", "ltx", "krea")) and host_is_old():
        return "needs a newer ComfyUI"
    try:
        exact = _sample(server, each, STOCK, None)
        stock = _sample(server, each, STOCK, each.dtype) if each.dtype else exact
    except PromptError:
        return "stock fails"
    if not all(stream.isfinite().all() for stream in stock):
        return "stock gives NaN"
    try:
        ours = _sample(server, each, each.config, each.dtype)
    except PromptError as error:
        return f"DIFFERS: {str(error)[:300]}"
    if each.dtype:
        errors = _spread(ours, exact), _spread(stock, exact)
        return (
            "same" if errors[0] <= HALF_RATIO * errors[1] else "DIFFERS: {:.1e} from fp32, not {:.1e}".format(*errors)
        )
    return "same" if distance(ours, stock) < TOLERANCE else f"DIFFERS: by {distance(ours, stock):.1e}"


def compare_each(server, numbers):
    """Draws with as many workers run together."""
    for number in sorted(numbers, key=lambda number: (draw(number).workers, draw(number).case.model)):
        yield (each := draw(number)), compare(server, each)


def search(server, numbers, of_patches=False):
    """Counts of the outcomes, and a line for each difference."""
    outcomes, differences = Counter(), []
    for each, outcome in (drawn_patches.compare_each if of_patches else compare_each)(server, numbers):
        outcomes[outcome.partition(":")[0]] += 1
        if outcome.startswith("DIFFERS"):
            differences.append(f"{outcome}\n    {each}")
            print(differences[-1], flush=True)
        if outcomes.total() % 100 == 0:
            print(outcomes.total(), dict(outcomes), flush=True)
    return outcomes, differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, nargs="+", default=[0])
    parser.add_argument("--patches", action="store_true")
    arguments = parser.parse_args()
    numbers = [at + each for at in arguments.first for each in range(arguments.draws)]
    with tempfile.TemporaryDirectory() as folder, Server(folder, *FP32, gpus=4) as server:
        outcomes, differences = search(server, numbers, arguments.patches)
    print(dict(outcomes))
    sys.exit(bool(differences))
