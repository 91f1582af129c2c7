import contextlib
import functools
import itertools
from types import SimpleNamespace

import pytest

from comfyui_parallel_dit.dist_backend.cli.main import main
from comfyui_parallel_dit.dist_backend.pipelines import parallel
from comfyui_parallel_dit.dist_backend.pool import Pool
from support import pipelines


class Lent(Pool):
    """One pool for a file's tests, since a start takes longer than any of them. It notes what it is asked."""

    def lend(self, trace_folder, on_phase, **others):
        self._trace_folder, self._on_phase = trace_folder, on_phase
        # For each request to a transformer, its jobs' shortcuts; and each call's trace, by whether it was a VAE's.
        self.requests, self.traces = [], {False: [], True: []}
        return self

    @contextlib.contextmanager
    def engine(self, model, name, opening, plan, is_helper=False):
        with super().engine(model, name, opening, plan, is_helper) as session:
            method = "help_with" if is_helper else "call"
            real = getattr(session, method)

            def noting(*arguments):
                answers = real(*arguments)
                self.traces[is_helper] += [each.trace for each in answers if each.trace]
                if not is_helper:
                    self.requests, self.during = [*self.requests, arguments[1]], self.status()
                return answers

            setattr(session, method, noting)
            yield session

    def release(self):
        """They are kept for the next test."""


@pytest.fixture(scope="module")
def lent_pool():
    yield (pool := Lent())
    Pool.release(pool)


@pytest.fixture
def pool(lent_pool, monkeypatch):
    monkeypatch.setattr(parallel, "Pool", lent_pool.lend)
    return lent_pool


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return functools.cache(lambda name: pipelines.write(name, tmp_path_factory.mktemp("pipelines") / name))


@pytest.fixture
def generate(pool, folder, tmp_path):
    """Runs the command on two workers, and gives its tensors with what the pool saw."""
    numbers = itertools.count()

    def run(name, **flags):
        output = tmp_path / f"output {next(numbers)}"
        flags = {"output_type": "pt", "devices": "cpu", "output": output} | flags
        assert main(["generate", *pipelines.flags(name, **{"model": folder(name)} | flags)]) == 0
        tensors = pipelines.results(output) if flags["output_type"] != "pil" else None
        return SimpleNamespace(result=tensors, output=output, after=pool.status(), **pool.during)

    return run
