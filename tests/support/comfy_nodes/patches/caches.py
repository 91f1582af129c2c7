"""Caches that keep their state in different places. Each saves, under `name`, what it measured and decided."""

import dataclasses

import torch

from ..registry import node, put
from .common import patch_node, replace_block


@dataclasses.dataclass
class Cache:
    """Reuses a block's residual until its input has drifted by `threshold`."""

    threshold: float
    last_input: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    drift: float = 0.0
    hits: int = 0

    def run(self, tokens, block):
        if self.residual is not None:
            self.drift = ((tokens - self.last_input).abs().mean() / self.last_input.abs().mean()).item()
            if self.drift < self.threshold:
                self.hits += 1
                return tokens + self.residual
        self.last_input = tokens.clone()
        self.residual = block() - self.last_input
        return self.last_input + self.residual


def add_cache(model, name, start, run, take_counters):
    """`start` and `take_counters` are called from outside the transformer, and `run` from inside."""
    steps = []

    def cached(arguments, others):
        return {"img": run(arguments["img"], lambda: others["original_block"](arguments)["img"])}

    def wrapper(apply_model, call):
        if call["timestep"][0] == call["c"]["transformer_options"]["sample_sigmas"][0]:
            start()
        output = apply_model(call["input"], call["timestep"], **call["c"])
        steps.append(take_counters())
        put(name, steps)
        return output

    model.set_model_patch_replace(cached, "dit", "double_block", 1)
    model.set_model_unet_function_wrapper(wrapper)


def take_counters(cache):
    counters, cache.hits = (cache.hits, cache.drift), 0
    return counters


CACHE_INPUTS = {"threshold": "FLOAT", "name": "STRING"}
current_cache = None


def start_global_cache(threshold):
    global current_cache
    current_cache = Cache(threshold)


def run_global_cache(tokens, block):
    return current_cache.run(tokens, block)


@patch_node(**CACHE_INPUTS)
def TestCacheInGlobal(model, transformer, threshold, name):
    add_cache(
        model, name, lambda: start_global_cache(threshold), run_global_cache, lambda: take_counters(current_cache)
    )


@patch_node(**CACHE_INPUTS)
def TestCacheInClosure(model, transformer, threshold, name):
    cache, hits = None, 0

    def start():
        nonlocal cache
        cache = Cache(threshold)

    def run(tokens, block):
        nonlocal hits
        output = cache.run(tokens, block)
        hits += take_counters(cache)[0]
        return output

    def take():
        nonlocal hits
        counters, hits = (hits, cache.drift), 0
        return counters

    add_cache(model, name, start, run, take)


@patch_node(**CACHE_INPUTS)
def TestCacheOnModule(model, transformer, threshold, name):
    def start():
        transformer.cache = Cache(threshold)

    add_cache(model, name, start, lambda *args: transformer.cache.run(*args), lambda: take_counters(transformer.cache))


@node({"model": "MODEL", "tag": "STRING"}, ("MODEL",))
def TestRemembers(model, tag):
    """Mixes each call's tokens with the last call's, from one prompt to the next. A new `tag` starts afresh."""
    memory = []

    def mix(tokens):
        memory[:] = [tokens.lerp(memory[0], 0.3) if memory else tokens.clone()]
        return memory[0].clone()

    replace_block(clone := model.clone(), 0, mix)
    return (clone,)


@patch_node()
def TestKeepsTokens(model, transformer):
    """Adds in some of what its block was last given, which may have been in an earlier prompt."""
    last = [0]

    def mixed(arguments, others):
        before, last[0] = last[0], arguments["img"].clone()
        return others["original_block"](arguments | {"img": arguments["img"] + before / 3})

    model.set_model_patch_replace(mixed, "dit", "double_block", 1)
