"""Every message between the pool and a worker.

Every worker gets every `Request`, in the same order, and answers it with one `Done`, `Stopped` or `Failed`.
"""

# A worker reads its first messages before it has imported torch.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from .codec import Message, Struct, TensorRef, Value

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from ..planning.approximations import Approximations
    from ..planning.cost import ModelShape, Rates, Split, Work  # noqa: F401
    from ..planning.placement import Footprint, Placement
    from ..planning.traffic import TransferSpeeds  # noqa: F401

# The request id of messages that need no answer.
NO_REPLY = 0
# torch's switches for TF32 and the like, by name.
Precision = Mapping[str, bool]
Result = TypeVar("Result")


class Request(Message, Generic[Result]):
    """A message that every worker answers. `Result` is the type of the `value` in its `Done`."""


class InboxAddress(Struct):
    """How the other workers open one worker's shared memory."""

    segment: str
    ipc_handle: str | None


class StoreAddress(Struct):
    """Where torch.distributed's rendezvous listens."""

    host: str
    port: int


class Started(Struct):
    address: InboxAddress | StoreAddress | None
    # Bytes of room in /dev/shm, where there is one.
    free_shm: int | None


class Start(Request[Started]):
    """Open your device and your end of the transport."""

    devices: Sequence[str]
    precision: Precision
    transport: str
    peer_to_peer: bool
    rendezvous_file: str


class SetPrecision(Request[None]):
    precision: Precision


class Hardware(Struct):
    name: str
    total_bytes: int
    free_bytes: int | None


class Join(Request[Hardware]):
    """Connect to the other workers, whose addresses are given by rank."""

    addresses: Sequence[InboxAddress | StoreAddress | None]


class SelfTest(Request[None]):
    """Make one small all-to-all, and check its data."""


class Diagnosis(Hardware):
    backend: str | None
    free_shm: int | None
    precision: Precision
    # For each attention kernel, why it cannot be used, or None.
    kernels: Mapping[str, str | None]
    # Bytes a second to each other rank.
    bandwidth: Sequence[float | None]


class Diagnose(Request[Diagnosis]):
    """Check your kernels, and measure your link to each other worker."""


class FindCopy(Request[None]):
    """On another machine: find your own copy of the client's file, for the next `OpenEngine`."""

    path: str
    name: str
    size: int
    digest: str


class ModelInfo(Struct):
    name: str
    footprint: Footprint


class LoadUpscaler(Request[ModelInfo]):
    """Build an upscale model from its weights. It is then placed as any other is."""

    model: str
    weights: Mapping[str, Tensor]


class MeasureRates(Request["Rates"]):
    """How fast do you compute, alone and with the others, and how fast do you exchange?"""

    dtype: torch.dtype
    kernel: str
    machine_size: int


class FreeMemory(Struct):
    # The bytes that the device can still take, and the most that the user lets this worker have in all.
    free: int
    limit: float


class GetFreeMemory(Request[FreeMemory]):
    pass


class MeasureTransfers(Request["TransferSpeeds"]):
    """How fast do weights reach your device from the other workers, and from this machine's memory?"""


class PlaceWeights(Request[int]):
    """Put the weights on the device. The result is the bytes that they take."""

    model: str
    placement: Placement


class Evict(Request[int]):
    """Take at least your rank's `wanted` bytes of weights off the device. The result is the bytes that stay."""

    model: str
    wanted: Sequence[int]


class Unload(Request[None]):
    model: str


class Upscale(Request[Sequence["Tensor | None"]]):
    """Run an upscale model. Each worker answers with the results of its own tiles."""

    model: str
    tiles: Sequence[Tensor]
    # The rank that takes each.
    owners: Sequence[int]


class OpenEngine(Request[None]):
    """Import a host's code, and make an empty engine for a model."""

    # With no name, the engine is not kept.
    model: str
    # Which adapter: one of the names in `worker_main.py`.
    adapter: str
    # The path and the stamp of the file that you are to build the model from, if you are.
    file: tuple[str, str] | None = None
    # What the adapter needs to import its host as the client has.
    settings: Mapping[str, Value] = field(default_factory=dict)


class StoreBlobs(Request[None]):
    """Keep these for the next `UpdateEngine`, after the first `start` that you have."""

    start: int
    blobs: Sequence[Tensor]


class EngineWeights(Struct):
    footprint: Footprint
    is_placed: bool
    held_bytes: int


class UpdateEngine(Request["EngineWeights | None"]):
    """What has changed in the model and its patches, or the arguments of the next calls."""

    model: str
    # Into how many parts tensor parallel cuts the layers.
    tensor: int
    # It is for the adapter to read.
    content: Value
    # The tensors' bytes: so many from `StoreBlobs`, and then these.
    stored: int = 0
    blobs: Sequence[Tensor | TensorRef] = ()
    # Of the constant tensors held so far, the slots to keep; and new ones to hold.
    keep: Sequence[str] = ()
    hold: Mapping[str, Tensor] = field(default_factory=dict)
    # For a mirror: objects to forget, the number of the next that you make, and whether your last answer was used.
    dropped: Sequence[int] = ()
    first_number: int = -1
    was_answered: bool = True
    # The ranks that are to take it, if some have missed what a call changed. The others answer None.
    ranks: Sequence[int] | None = None


class EngineTrace(Struct):
    """What a call computed, for the planner, and what it had to gather."""

    shape: ModelShape
    work: Work
    is_split: bool
    gathers_in_a_block: int
    gathered_bytes: int
    # The operations that gathered most often.
    reasons: Sequence[str]
    # How many blocks ran from a recording.
    replayed_blocks: int
    # Why each setting that did not apply did not.
    left_out: Mapping[str, str]


class EngineAnswer(Struct):
    # Whether the call changed anything that a later one could read.
    keeps_state: bool
    # A hash of the shards that it gathered, in which all workers must agree.
    gathered_shards: int
    held_bytes: int
    # The sums for a calibration, if the call was to measure them.
    measured: Tensor | None
    job: int
    # From one of each job's workers: the result, for the adapter to read, and the trace.
    content: Value
    trace: EngineTrace | None
    blobs: Sequence[Tensor]
    # From a mirror: the number of its next object, a hash of what it computed, and whether it has sharded objects.
    next_number: int = -1
    history: int = 0
    keeps_shards: bool = False


class NoStages(Struct):
    """The answer of a worker whose model cannot run in stages. The call has changed nothing."""

    reason: str


class CallEngine(Request["EngineAnswer | NoStages | None"]):
    """Make the calls of the last `UpdateEngine`, side by side. An idle worker answers None."""

    model: str
    split: Split
    kernel: str = "auto"
    in_8_bits: bool = False
    is_traced: bool = False
    # Without this, only the results are wanted, and what else the calls change is undone.
    keeps_changes: bool = True
    # The sequence ranks' speeds, if their shares are not even.
    speeds: Sequence[float] = ()
    run_cache_bytes: int = 0
    compile: str | None = None
    # For each job: the name under which its conditioning keeps what these need from step to step, or "".
    approximations: Sequence[tuple[str, Approximations | None]] = ()
    # For a VAE, whose call belongs to no run. Nothing is kept after it.
    is_helper: bool = False
    # In how many parts the call goes through the stages: of its tokens with stale keys, and else of its rows.
    chunks: int = 1
    has_stale_keys: bool = False
    # Only one of the split's jobs is sent this, and the update has just that job's call.
    is_for_one_team: bool = False
    # The latent is shared out by rows as it enters the model, and its tokens never are.
    by_rows: bool = False

    def call_number(self, job: int) -> int:
        """Which of the update's calls that job makes."""
        return 0 if self.is_for_one_team else job


class FetchFromEngine(Request["Tensor | None"]):
    """The bytes of the memory that these tensors share, which calls have left with you. One rank answers."""

    model: str
    numbers: Sequence[int]
    was_answered: bool
    # As in `UpdateEngine`.
    ranks: Sequence[int] | None


class EndRun(Request[None]):
    """A sampling has ended: drop what was kept for it, and give back cached memory."""


class Pause(Message):
    """The first half of a cancel: pass no more checkpoints, and answer `Paused` at once."""


class Paused(Message):
    passed: int


class StopAfter(Message):
    """The second half of a cancel: catch up with the furthest worker, then stop. No exchange is left half done."""

    # How many checkpoints each rank has passed.
    passed: Sequence[int]


class WhichKernel(Message):
    """A worker asks, at any time, which attention kernel to use. The fields are those of `KernelChoices.agree`."""

    question: str
    proposal: str | None
    rejected: str | None


class UseKernel(Message):
    name: str | None


class Heartbeat(Message):
    activity: str
    # Grows for as long as the worker is not stuck.
    progress: int
    # The most seconds so far between two checkpoints.
    longest_stretch: float
    # How much of the request is done, from 0 to 1, where that is known.
    share: float | None = None


class KeepAlive(Message):
    """From an agent: its machine is still there, even if its worker is frozen."""


class LogLine(Message):
    """From an agent: a line of its worker's output."""

    line: str


class Exited(Message):
    """From an agent: its worker has ended."""

    how: str
    output: str


class StepStats(Struct):
    """What one worker measured during a request that runs a model."""

    compute_seconds: float = 0
    wait_seconds: float = 0
    sent_bytes: int = 0
    peak_bytes: int = 0
    activation_bytes: int = 0
    compiled_graphs: int = 0
    kernels: Sequence[str] = ()
    # On request: the bytes of a Chrome trace.
    trace: Tensor | None = None


class Done(Message, Generic[Result]):
    # Exchanges made. None if the count need not match the other workers', as when idle or in a pipeline.
    exchanges: int | None
    value: Result
    stats: StepStats = field(default_factory=StepStats)


class Stopped(Message):
    exchanges: int | None


class Failed(Message):
    exchanges: int | None
    kind: Literal["input", "unsupported", "memory", "device", "link", "engine", "other"]
    text: str
    traceback: str
    activity: str


Answer = Done | Stopped | Failed
