"""PipeFusion once it is lossy: against the algorithm written out for one process, and its state."""

import time
from dataclasses import replace

import pytest
import torch

from comfyui_parallel_dit.dist_backend.attention.intercept import Intercept
from comfyui_parallel_dit.dist_backend.models.families.record import Tokens
from comfyui_parallel_dit.dist_backend.planning.plan import Plan
from comfyui_parallel_dit.dist_backend.pool import DenoiseLoop, Job, LoopForward, ModelSpec, Pool
from comfyui_parallel_dit.dist_backend.weights.files import read_header
from comfyui_parallel_dit.dist_backend.worker.loader import Dtypes, build_model
from support import recordings
from support.cases import TOLERANCE, distance

pytestmark = pytest.mark.slow

TWO = Plan(("cpu",) * 2, stages=2)
FOUR = Plan(("cpu",) * 4, ulysses=2, stages=2)
SIGMAS = [0.9, 0.6, 0.3, 0.0]
# Every how many attentions one is over the split streams; those streams; and the timestep at a noise level of 1.
MODELS = {"wan_t2v": (2, ("video",), 1000), "flux_dev": (1, ("text", "image"), 1)}


def euler(case, forward):
    inputs = recordings.load(case)["inputs"]
    x = inputs["x"]
    for step, sigma in enumerate(SIGMAS[:-1]):
        timestep = torch.full_like(inputs["timestep"], sigma * MODELS[case][2])
        x = x + (SIGMAS[step + 1] - sigma) * forward(inputs | {"x": x, "timestep": timestep}, step)
    return x


def on_workers(pool, path, case, plan):
    def forward(inputs, step):
        return pool.call_each(ModelSpec.of(path), plan, [Job(inputs, conditioning="prompt", step=step)])[0]

    return euler(case, forward)


def written_out(path, case, patches, warmup):
    """Patch after patch goes through the whole model. Each attention sees every token's newest keys."""
    parts = build_model(read_header(str(path)), Dtypes(torch.float32, torch.float32), torch.device("cpu"))
    parts.store.place(1, None, 1.0, lambda place: None)
    (every, streams, _), kept = MODELS[case], {}

    def forward(inputs, step):
        packed = parts.family.pack(parts.module, **inputs)
        tokens = {name: each for name, each in packed.inputs.items() if isinstance(each, Tokens)}
        lengths = {
            name: max(each.tensor.shape[1] for each in tokens.values() if each.stream == name) for name in streams
        }
        count, outputs = 1 if step < warmup else patches, []
        for patch in range(count):
            own = {name: torch.arange(length).tensor_split(count)[patch] for name, length in lengths.items()}
            places = torch.cat(
                [own[name] + sum(lengths[each] for each in streams[:at]) for at, name in enumerate(streams)]
            )
            calls = iter(range(100))

            def attend(q, k, v, bias, places=places, calls=calls, count=count):
                if (number := next(calls)) % every == 0:
                    if count == 1:
                        kept[number] = torch.stack([k, v])
                    kept[number][:, :, places] = torch.stack([k, v])
                    k, v = kept[number]
                weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
                return torch.einsum("bhqk,bkhd->bqhd", weights, v)

            local = {
                name: each.tensor[:, own[each.stream]]
                if each.stream in own and each.tensor.shape[1] > 1
                else each.tensor
                for name, each in tokens.items()
            }
            with Intercept(attend), torch.no_grad():
                outputs += parts.module(**packed.inputs | local)
        return packed.unpack(torch.cat(outputs, dim=1))

    return euler(case, forward)


def denoise_loop(case, on_step=lambda step, denoised: None, repeat=1):
    """The same Euler steps as a table. Each latent is a mix of the start and the denoised latents so far."""
    inputs, sigmas, mix = recordings.load(case)["inputs"], SIGMAS[:-1] * repeat, [[1.0]]
    for sigma, following in zip(sigmas, SIGMAS[1:] * repeat, strict=True):
        mix.append([share * following / sigma for share in mix[-1]] + [1 - following / sigma])
    timesteps = torch.tensor(sigmas)[:, None].expand(-1, len(inputs["x"])) * MODELS[case][2]
    return DenoiseLoop(
        inputs["x"], sigmas, list(range(len(sigmas))), mix, [LoopForward(inputs, timesteps, [1.0])], on_step
    )


@pytest.mark.sampled
@pytest.mark.parametrize("case", MODELS)
@pytest.mark.parametrize(
    "plan",
    [
        replace(FOUR, patches=3),
        replace(FOUR, ulysses=1, ring=2, patches=4, fsdp=2),
        replace(FOUR, ulysses=1, tensor=2),
        replace(FOUR, ulysses=1, cfg=2, patches=3, warmup=2),
        TWO,
        replace(TWO, patches=6),
    ],
    ids=lambda plan: f"{plan}, {plan.patches} patches",
)
def test_it_is_the_algorithm_whether_or_not_the_pipeline_stays_full(pool, model_file, plan, case):
    path, steps = model_file(case), []
    expected = written_out(path, case, plan.patches or plan.stages, plan.warmup)
    assert distance(expected, written_out(path, case, 1, 1)) > 20 * TOLERANCE, "exact attention would pass"
    assert distance(on_workers(pool, path, case, plan), expected) < TOLERANCE
    (full,) = pool.call_each(ModelSpec.of(path), plan, [denoise_loop(case, lambda step, denoised: steps.append(step))])
    assert distance(full, expected) < TOLERANCE
    assert steps == [0, 1, 2]
    pool.rest()


@pytest.mark.parametrize("plan", [replace(TWO, patches=1), replace(TWO, warmup=3)])
def test_one_patch_or_a_long_warm_up_is_exact(pool, model_file, plan):
    path = model_file("wan_t2v")
    assert distance(on_workers(pool, path, "wan_t2v", plan), written_out(path, "wan_t2v", 1, 1)) < TOLERANCE


def test_stale_keys_reach_neither_another_conditioning_nor_another_run(pool, model_file):
    model, recording = ModelSpec.of(model_file("wan_t2v")), recordings.load("wan_t2v")
    inputs = recording["inputs"]

    def error(name, x=inputs["x"]):
        (ours,) = pool.call_each(model, TWO, [Job(inputs | {"x": x}, conditioning=name, step=5)])
        return distance(ours, recording["output"])

    error("a"), error("b", -inputs["x"])
    assert error("a") < TOLERANCE < error("b") / 20
    error("a", -inputs["x"])
    pool.rest()
    assert error("a") < TOLERANCE


def test_a_cancel_at_any_moment_stops_a_full_pipeline_and_keeps_the_workers(model_file):
    class Cancel(BaseException):
        pass

    def poll():
        if deadline and time.monotonic() > deadline[0]:
            raise Cancel

    deadline, model = [], ModelSpec.of(model_file("flux_dev"))
    with Pool(poll) as pool:
        pool.load(model, FOUR)
        pids = [worker["pid"] for worker in pool.status()["workers"]]
        for plan in (replace(FOUR, patches=3, fsdp=2), Plan(FOUR.devices, stages=4)):
            (right,) = pool.call_each(model, plan, [denoise_loop("flux_dev")])
            for seconds in (0.05, 0.13, 0.34, 0.55):
                endless = denoise_loop("flux_dev", repeat=100)
                deadline.append(time.monotonic() + seconds)
                with pytest.raises(Cancel):
                    pool.call_each(model, plan, [endless])
                deadline.clear()
                assert torch.equal(pool.call_each(model, plan, [denoise_loop("flux_dev")])[0], right)
        assert [worker["pid"] for worker in pool.status()["workers"]] == pids
