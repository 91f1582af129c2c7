"""Starting workers and joining them. A link that fails its test is tried again in a slower, safer way."""

from collections.abc import Callable

from ..errors import StallError, WorkerError
from ..planning.plan import Plan
from ..protocol import messages as m
from ..protocol import precision
from .diagnosis import BrokenLinkError
from .executor import Executor, Poll
from .link_settings import LinkSettings, fallback, first_choice, without_shm
from .logs import log

# NCCL takes a few seconds to connect eight GPUs. Broken peer-to-peer never does.
_SELF_TEST_SECONDS = 45.0


class Launcher:
    """Starts a pool's workers. It remembers which link settings worked, so later starts skip the same failures."""

    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        # The settings that worked, keyed by those that would be tried first.
        self._worked: dict[LinkSettings, LinkSettings] = {}
        # The least room in /dev/shm that any of the latest workers found.
        self._free_shm: int | None = None

    def start(self, plan: Plan, launch: Callable[[LinkSettings], Executor]) -> list[m.Hardware]:
        """Start workers and return their hardware. The last executor that `launch` returned is the one that works."""
        first = first_choice(plan)
        link = self._worked.get(first, first)
        while True:
            executor = launch(link)
            try:
                hardware = self._join(executor, plan)
            except BrokenLinkError as error:
                executor.end()
                link = self._next(link, plan, error)
            except BaseException:
                executor.end()
                raise
            else:
                self._worked[first] = link
                return hardware

    def after_lost_link(self, plan: Plan, link: LinkSettings) -> None:
        """Avoid a small /dev/shm next time. NCCL connects groups at first use, so it can fill up after the test."""
        if found := without_shm(link, self._free_shm):
            self._worked[first_choice(plan)], why = found
            log.warning("Parallel DiT: the workers lost their link. The next prompt starts them %s", why)

    def _join(self, executor: Executor, plan: Plan) -> list[m.Hardware]:
        link = executor.link
        start = m.Start(executor.devices, precision.read(), link.transport, link.peer_to_peer, executor.rendezvous_file)
        started = executor.call(start, plan.patience, self._poll)
        self._free_shm = min((each.free_shm for each in started if each.free_shm is not None), default=None)
        hardware = executor.call(m.Join([each.address for each in started]), plan.patience, self._poll)
        try:
            executor.call(m.SelfTest(), min(plan.patience, _SELF_TEST_SECONDS), self._poll)
        except StallError as error:
            raise BrokenLinkError(str(error)) from None
        return hardware

    def _next(self, failed: LinkSettings, plan: Plan, error: WorkerError) -> LinkSettings:
        found = fallback(failed, plan.devices[0] != "cpu", self._free_shm)
        if found is None:
            hint = "Start ComfyUI with NCCL_DEBUG=INFO to see why, or set" if failed.transport == "nccl" else "Set"
            raise WorkerError(
                f"The workers cannot exchange data, with peer-to-peer or without it. {hint} devices to one GPU."
                f"\n\n{error}"
            ) from None
        log.info("Parallel DiT: %s", str(error).partition("\n")[0])
        log.warning("Parallel DiT: the workers failed their link test. Starting them again %s", found[1])
        return found[0]
