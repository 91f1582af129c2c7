"""Starting workers and joining them. A link that fails its test is tried again in a slower, safer way."""

from collections.abc import Callable
from typing import Any

from ..errors import StallError, WorkerError
from ..plan import Plan
from ..protocol import messages as m
from ..protocol import precision
from .crew import Crew, Poll
from .diagnosis import BrokenLinkError
from .link_settings import LinkSettings, fallback, first_choice, without_shm
from .logs import log

# NCCL takes a few seconds to connect eight GPUs. Broken peer-to-peer never does.
_SELF_TEST_SECONDS = 45.0


class Startup:
    """One for a pool. It remembers what worked, so that later starts do not wait for the same failures."""

    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        # By what would be tried first.
        self._worked: dict[LinkSettings, LinkSettings] = {}
        # The least that any of the last workers found.
        self.free_shm: int | None = None

    def start(self, plan: Plan, launch: Callable[[LinkSettings], Crew]) -> list[dict[str, Any]]:
        """Each worker's hardware. The last crew that `launch` returned is the one that works."""
        first = first_choice(plan)
        link = self._worked.get(first, first)
        while True:
            crew = launch(link)
            try:
                hardware = self._join(crew, plan)
            except BrokenLinkError as error:
                crew.end()
                link = self._next(link, plan, error)
            except BaseException:
                crew.end()
                raise
            else:
                self._worked[first] = link
                return hardware

    def after_lost_link(self, plan: Plan, link: LinkSettings) -> None:
        """NCCL connects each group at its first use, so /dev/shm can run out long after the test."""
        if found := without_shm(link, self.free_shm):
            self._worked[first_choice(plan)], why = found
            log.warning("Parallel DiT: the workers lost their link. The next prompt starts them %s", why)

    def _join(self, crew: Crew, plan: Plan) -> list[dict[str, Any]]:
        def ask(message: m.Message, patience: float = plan.patience) -> list[Any]:
            return [answer.value for answer in crew.ask(message, patience, self._poll)]

        link = crew.link
        ends = ask(
            m.Start(list(crew.devices), precision.read(), link.transport, link.peer_to_peer, crew.rendezvous_file)
        )
        self.free_shm = min((each["free_shm"] for each in ends if each["free_shm"] is not None), default=None)
        hardware = ask(m.Join([each["address"] for each in ends]))
        try:
            ask(m.SelfTest(), min(plan.patience, _SELF_TEST_SECONDS))
        except StallError as error:
            raise BrokenLinkError(str(error)) from None
        return hardware

    def _next(self, failed: LinkSettings, plan: Plan, error: WorkerError) -> LinkSettings:
        found = fallback(failed, plan.devices[0] != "cpu", self.free_shm)
        if found is None:
            hint = "Start ComfyUI with NCCL_DEBUG=INFO to see why, or set" if failed.transport == "nccl" else "Set"
            raise WorkerError(
                f"The workers cannot exchange data, with peer-to-peer or without it. {hint} devices to one GPU."
                f"\n\n{error}"
            ) from None
        log.info("Parallel DiT: %s", str(error).partition("\n")[0])
        log.warning("Parallel DiT: the workers failed their link test. Starting them again %s", found[1])
        return found[0]
