"""Many prompts through a real server, with random cancels, kills, frees and changes of model, size and split.

    python tests/soak.py --prompts 500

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
from dataclasses import replace

import psutil

from support.cases import CASES, SPLITS, TOLERANCE, distance
from support.comfy import PromptError, Server, wait_until
from support.workflow import STOCK, Workflow

JOBS = [
    CASES["wan_t2v"],
    replace(CASES["wan_t2v"], shapes=((2, 16, 3, 18, 22),)),
    CASES["flux_kontext"],
    replace(CASES["flux_dev"], shapes=((1, 16, 33, 30),)),
    CASES["ltx23_i2v"],
]
SEEDS = (1, 2, 3)
# Out of a hundred prompts.
EVENTS = {"nothing": 70, "cancel": 16, "kill": 3, "unload": 7, "free": 2, "release": 2}
# The error that each may give the prompt that it hits.
EXCUSES = {"cancel": "execution_interrupted", "kill": "was killed by SIGKILL", "release": "released during this run"}
MOST_GROWTH = {"server MB": 100, "worker MB": 100, "descriptors": 4, "threads": 4, "processes": 0}


def disturb(server, event):
    if event == "cancel":
        server.request("/interrupt", {})
    elif event == "release":
        server.request("/parallel_dit/release", {})
    elif event in ("unload", "free"):
        server.request("/free", {"unload_models": True, "free_memory": event == "free"})
    elif event == "kill":
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            psutil.Process(server.pids()[-1]).kill()


def usage(server):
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
    right = {
        (index, seed): Workflow(server, job, STOCK).sample(seed=seed).run()
        for index, job in enumerate(JOBS)
        for seed in SEEDS
    }

    def prompt(index, split, event):
        seed = rng.choice(SEEDS)
        flow = Workflow(server, JOBS[index], SPLITS[split]).sample(seed=seed).queue()
        if event != "nothing":
            # Mostly in mid-run, and sometimes while the workers start or load.
            if rng.random() < 0.8:
                wait_until(lambda: server.status()["state"] == "running" or server.request(f"/history/{flow.prompt}"))
            time.sleep(rng.uniform(0, 0.08))
            disturb(server, event)
        try:
            assert distance(flow.result(), right[index, seed]) < TOLERANCE, f"wrong result after {event}"
        except PromptError as error:
            assert event in EXCUSES and EXCUSES[event] in str(error), f"unexplained failure after {event}: {error}"
            return "ended by " + event
        return "right"

    def measure():
        """In one fixed state, so that samples compare like with like."""
        for index, split in itertools.product(range(len(JOBS)), ("ulysses2", "ring2", "cfg")):
            prompt(index, split, "nothing")
        usages.append(usage(server))

    measure()
    for number in range(prompts):
        event = events[number % len(events)] if events else rng.choices(list(EVENTS), EVENTS.values())[0]
        outcomes[prompt(rng.randrange(len(JOBS)), rng.choice(["ulysses2", "ring2", "cfg"]), event)] += 1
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
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        outcomes, usages = soak(server, arguments.prompts, arguments.seed)
    print(f"All {arguments.prompts} prompts ended, and no result was wrong: {dict(outcomes)}")
    for name in MOST_GROWTH:
        print(f"{name}: {', '.join(f'{each[name]:.0f}' for each in usages)}")
