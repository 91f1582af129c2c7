"""Many prompts through a real server, with random cancels, kills, pauses, frees and replaced files.

    python tests/soak.py --prompts 2000

It fails if a prompt hangs, a result differs from the stock loader's, a prompt fails without having been disturbed,
or memory, file descriptors, threads or processes pile up.
"""

import argparse
import contextlib
import itertools
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil

from support import vaes
from support.cases import CASES, SPLITS, TOLERANCE, Case, distance
from support.comfy import FP32, PromptError, Server, wait_until
from support.loras import lora
from support.models import weights, write_model
from support.nodes import loader, model_patch, residuals
from support.quantised import write_quantised
from support.workflow import STOCK, Workflow

PAUSE_SECONDS, WATCHDOG_SECONDS = 4, 3
REPLACED = "replaced.safetensors"


def _decoded(flow):
    loader = "VAELoader" if flow.config is STOCK else "ParallelDiTVAELoader"
    vae = flow.add(loader, vae_name=vaes.write(flow.server, "wan21"))
    flow.latent = flow.add("TestAsLatent", image=flow.add("VAEDecode", samples=flow.latent, vae=vae))


@dataclass(frozen=True)
class Job:
    case: Case
    file: str | None = None
    # Each adds nodes to the workflow, on one side of the sampler.
    before: Callable = lambda flow: None
    after: Callable = lambda flow: None

    def queue(self, server, config, seed):
        self.before(flow := Workflow(server, self.case, config, self.file))
        self.after(flow.sample(seed=seed))
        return flow.queue()


def make_jobs(server):
    """The last one's file is the one that gets replaced."""
    loras = [server.lora_file(lora("flux_dev", kind)) for kind in ("peft", "lokr")]
    write_quantised("flux_dev", "fp8", server.models / "soak_fp8.safetensors")
    return [
        Job(CASES["wan_t2v"]),
        Job(replace(CASES["wan_t2v"], shapes=((2, 16, 3, 18, 22),))),
        Job(replace(CASES["wan_t2v"], shapes=((1, 16, 2, 5, 3),)), after=_decoded),
        Job(CASES["flux_kontext"], before=lambda flow: flow.lora(loras[0], 0.5).lora(loras[1])),
        Job(replace(CASES["flux_dev"], shapes=((1, 16, 33, 30),)), before=lambda flow: residuals(flow, "Flux.1")),
        Job(CASES["flux_dev"], "soak_fp8.safetensors", Workflow.in_fp32),
        Job(CASES["flux_dev"], "soak_fp8.safetensors", lambda flow: flow.lora(loras[0]).in_fp32()),
        Job(CASES["qwen_edit_2511"], before=_block_wise_control),
        Job(CASES["ltx23_i2v"]),
        # Patches, with a LoRA and with a cache's state; and the fallback.
        Job(CASES["flux_dev"], before=lambda flow: flow.lora(loras[0]).patch("TestAttentionClosures")),
        Job(CASES["wan_t2v"], before=lambda flow: flow.patch("TestCacheInClosure", threshold=0.3, name="cache")),
        Job(CASES["wan_t2v"], before=lambda flow: flow.patch("TestHoldsLock")),
        Job(CASES["flux_dev"], REPLACED),
    ]


def _block_wise_control(flow):
    model_patch(flow, loader(flow, "qwen", {"num_layers": 2, "dim": 256}), "wan21")


def put_in_place(server, version, name=REPLACED):
    write_model("flux_dev", server.folder / "draft", weights("flux_dev", version)).replace(server.models / name)


def stock_results(server, jobs, versions):
    """By job, seed and version of the replaced file.

    Stock's loader keeps the weights that it first read under a name, so here each version has a name of its own.
    """
    results = {}
    for version in versions:
        put_in_place(server, version, name := f"{version}.safetensors")
        # With a LoRA, stock's first run differs from its later ones. No prompt has that one's seed.
        for (index, job), seed in itertools.product(enumerate(jobs), (0, *SEEDS)):
            if job.file == REPLACED:
                results[index, seed, version] = replace(job, file=name).queue(server, STOCK, seed).result()
            else:
                known = results.get((index, seed, versions[0]))
                results[index, seed, version] = known or job.queue(server, STOCK, seed).result()
    return results


SEEDS = (1, 2, 3)
# Out of two hundred prompts. Those that end the workers are rare, so that workers live long enough to show a leak.
EVENTS = {"nothing": 140, "pause": 2, "replace": 8, "cancel": 32, "kill": 2, "unload": 14, "free": 1, "release": 1}
# The error that each may give the prompt that it hits.
EXCUSES = {"cancel": "execution_interrupted", "kill": "was killed by SIGKILL", "release": "released during this run"}
EXCUSES["replace"] = "changed on disk"
MOST_GROWTH = {"server MB": 100, "worker MB": 100, "descriptors": 4, "threads": 4, "processes": 0}


def disturb(server, event):
    if event == "cancel":
        server.request("/interrupt", {})
    elif event == "release":
        server.request("/parallel_dit/release", {})
    elif event in ("unload", "free"):
        server.request("/free", {"unload_models": True, "free_memory": event == "free"})
    elif event == "pause":
        everyone = [process := psutil.Process(server.process.pid), *process.children()]
        for act, seconds in ((psutil.Process.suspend, PAUSE_SECONDS), (psutil.Process.resume, 0)):
            for each in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(each)
            time.sleep(seconds)
    elif event == "kill":
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            psutil.Process(server.pids()[-1]).kill()


def usage(server):
    # ComfyUI does this every ten seconds, and until then a model that is gone keeps its file open.
    server.request("/test/collect", {})
    process = psutil.Process(server.process.pid)
    workers = process.children(recursive=True)
    return {
        "server MB": process.memory_info().rss / 1e6,
        "worker MB": max(worker.memory_info().rss for worker in workers) / 1e6,
        "descriptors": process.num_fds() + sum(worker.num_fds() for worker in workers),
        "threads": process.num_threads(),
        "processes": len(workers),
    }


def soak(server, prompts, seed, events=None):
    """Counts of the outcomes, and the usage near the start and at the end. `events` replaces the random ones."""
    rng, outcomes, usages = random.Random(seed), Counter(), []
    jobs, versions = make_jobs(server), ["first", "second"]
    right = stock_results(server, jobs, versions)
    put_in_place(server, versions[0])

    def prompt(index, split, event):
        seed, index = rng.choice(SEEDS), len(jobs) - 1 if event == "replace" else index
        config = SPLITS[split] | {"watchdog_seconds": WATCHDOG_SECONDS * (event == "pause")}
        flow = jobs[index].queue(server, config, seed)
        if event != "nothing":
            # Mostly in mid-run, and sometimes while the workers start or load.
            if rng.random() < 0.8:
                wait_until(lambda: server.status()["state"] == "running" or server.request(f"/history/{flow.prompt}"))
            time.sleep(rng.uniform(0, 0.08))
            disturb(server, event)
        if event == "replace":
            versions.reverse()
            put_in_place(server, versions[0])
        try:
            # A file that is replaced in mid-prompt may have been read before, or after.
            result, allowed = flow.result(), versions if event == "replace" else versions[:1]
            error = min(distance(result, right[index, seed, version]) for version in allowed)
            assert error < TOLERANCE, f"job {index} was {error:.1e} off after {event}"
        except PromptError as error:
            assert event in EXCUSES and EXCUSES[event] in str(error), f"unexplained failure after {event}: {error}"
            return "ended by " + event
        return "right"

    def measure():
        """In one fixed state, so that samples compare like with like."""
        for index, split in zip(range(len(jobs)), itertools.cycle(("ulysses2", "ring2", "cfg"))):
            prompt(index, split, "nothing")
        usages.append(usage(server))

    measure()
    for number in range(prompts):
        event = events[number % len(events)] if events else rng.choices(list(EVENTS), EVENTS.values())[0]
        outcomes[prompt(rng.randrange(len(jobs)), rng.choice(["ulysses2", "ring2", "cfg"]), event)] += 1
        if (number + 1) % 100 == 0 or number + 1 == prompts:
            measure()
            print(number + 1, dict(outcomes), {name: round(value) for name, value in usages[-1].items()}, flush=True)
    for name, most in MOST_GROWTH.items():
        assert usages[-1][name] - usages[0][name] <= most, f"{name} grew: {[round(each[name]) for each in usages]}"
    return outcomes, usages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(folder, *FP32) as server:
        outcomes, usages = soak(server, arguments.prompts, arguments.seed)
    print(f"All {arguments.prompts} prompts ended, and no result was wrong: {dict(outcomes)}")
    for name in MOST_GROWTH:
        print(f"{name}: {', '.join(f'{each[name]:.0f}' for each in usages)}")
