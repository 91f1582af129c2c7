"""The typed messages. Each travels with the id of the request that it belongs to.

Every worker gets every request, in the same order, and answers it with one `Done`, `Stopped` or `Failed`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import IO, Any, ClassVar

from .frames import Blob, ProtocolError, pack_frame, read_frame
from .values import decode, encode

# The request id of messages that need no answer.
NO_REPLY = 0


@dataclass(frozen=True)
class Message:
    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


@dataclass(frozen=True)
class Start(Message):
    """Take your device. Answers with your `address` for the others, and the `free_shm` bytes of /dev/shm."""

    devices: list[str]
    # The parent's choices of TF32 and the like, from `precision.read`.
    precision: dict[str, Any]
    transport: str
    peer_to_peer: bool
    rendezvous_file: str


@dataclass(frozen=True)
class SetPrecision(Message):
    """The parent's switches have changed since `Start`."""

    precision: dict[str, Any]


@dataclass(frozen=True)
class Join(Message):
    """Answers with the name and the memory of your device."""

    # By rank, as each answered `Start`.
    addresses: list[dict[str, Any] | None]


@dataclass(frozen=True)
class SelfTest(Message):
    """One small all-to-all, with its data checked."""


@dataclass(frozen=True)
class Examine(Message):
    """Describe your device and kernels, and measure your link to each other worker."""


@dataclass(frozen=True)
class Locate(Message):
    """On another machine: find your own copy of this version of the client's file, for the next `Load`."""

    path: str
    name: str
    size: int
    digest: str


@dataclass(frozen=True)
class Load(Message):
    """Build the model from its header, with no weights yet. Answers with its family, `Footprint` and `Anatomy`."""

    model: str
    path: str
    stamp: str
    storage_dtype: str
    compute_dtype: str
    fast: list[str]
    triton: bool
    # For a VAE, the prefix of its weights in the file.
    vae: str | None
    addon: list[str] | None
    spare: list[str]
    tensor: int
    stages: int
    stage_blocks: list[int]


@dataclass(frozen=True)
class Hold(Message):
    """Tensors, by slot, for a `Repatch` to refer to."""

    model: str
    tensors: dict[str, Any]


@dataclass(frozen=True)
class Repatch(Message):
    """All the patches that the model has from the next `Place` on, and the slots that they use."""

    model: str
    patches: dict[str, list[dict[str, Any]]]
    slots: list[str]
    # Into quantised weights too.
    merge: bool = False


@dataclass(frozen=True)
class Count(Message):
    """The batch rows, and the tokens in each stream, of a forward with these inputs."""

    model: str
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Clock(Message):
    """How fast you compute, alone and with the others, and how fast you exchange. Answers with `Rates`."""

    dtype: str
    kernel: str
    # How many workers each machine has.
    machine: int


@dataclass(frozen=True)
class Survey(Message):
    """How many more bytes your device can take."""


@dataclass(frozen=True)
class Gauge(Message):
    """How fast weights reach your device from the other workers, and from this model's file."""

    model: str


@dataclass(frozen=True)
class Place(Message):
    """Put the weights on the device, as a `Placement` says. Answers with the bytes that they take."""

    model: str
    shards: int
    kept: float


@dataclass(frozen=True)
class Evict(Message):
    """Take the weights off the device, and keep the rest of the model."""

    model: str


@dataclass(frozen=True)
class Unload(Message):
    model: str


@dataclass(frozen=True)
class Call(Message):
    """Run a model's `forward`, a `course` of them, or an entry point. Each team's leader answers with its result."""

    model: str
    entry: str
    # For each team.
    jobs: list[dict[str, Any]]
    # Of the tensors held so far, the slots to keep; and new ones to hold.
    keep: list[str]
    hold: dict[str, Any]
    # The fields of a `Split`.
    split: dict[str, int]
    kernel: str
    patches: int = 1
    # How many of the first forwards take all their tokens at once.
    exact: int = 1
    # For each team's forward, the name and epoch of what it uses of earlier ones and leaves for later ones, if it does.
    memories: list[tuple[str, int]] | None = None
    # For each team, the fields of its `Shortcuts`.
    shortcuts: list[dict[str, Any]] | None = None
    # Of the sequence ranks, if their shares are not even.
    speeds: Sequence[float] = ()
    # For what is computed once a run.
    once_bytes: int = 0
    compile: str | None = None
    in_8_bits: bool = False
    is_traced: bool = False


@dataclass(frozen=True)
class Transcode(Message):
    """A VAE's `encode` or `decode`. Each worker answers with its band of every tensor, or with whole ones."""

    model: str
    entry: str
    tensors: list[Any]
    # The rank that takes each tensor whole, or None for bands.
    owners: list[int] | None


@dataclass(frozen=True)
class Rest(Message):
    """A run has ended: drop the held tensors and give back cached memory."""


@dataclass(frozen=True)
class Pause(Message):
    """First half of a cancel: pass no more checkpoints, and answer `Paused` at once."""


@dataclass(frozen=True)
class Paused(Message):
    passed: int


@dataclass(frozen=True)
class StopAfter(Message):
    """Second half of a cancel: catch up with the furthest worker, then stop. No exchange is left half done."""

    # By rank.
    passed: list[int]


@dataclass(frozen=True)
class WhichKernel(Message):
    """A worker asks, at any time, which attention kernel to use. The fields are those of `KernelChoices.agree`."""

    question: str
    proposal: str | None
    rejected: str | None


@dataclass(frozen=True)
class UseKernel(Message):
    name: str | None


@dataclass(frozen=True)
class Stepped(Message):
    """A course has finished one more of its forwards."""

    number: int
    denoised: Any


@dataclass(frozen=True)
class Heartbeat(Message):
    place: str
    # Grows whenever the worker is getting somewhere.
    progress: int
    longest_stretch: float
    # How much of the request is done, from 0 to 1, where that is known.
    share: float | None = None


@dataclass(frozen=True)
class Tick(Message):
    """A keeper is still there, even if its worker is frozen."""


@dataclass(frozen=True)
class Said(Message):
    """A line of a kept worker's output."""

    line: str


@dataclass(frozen=True)
class Exited(Message):
    """A kept worker has ended."""

    how: str
    output: str


@dataclass(frozen=True)
class Done(Message):
    # None if it need not match the other workers': this one was idle, or in a pipeline.
    exchanges: int | None
    value: Any
    # The worker's entries in the pool's status, those that changed.
    report: dict[str, Any]
    # A call's `trace`, and what it `measured` for a calibration.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stopped(Message):
    exchanges: int | None


@dataclass(frozen=True)
class Failed(Message):
    exchanges: int | None
    # "input", "memory", "device", "link" or "other".
    kind: str
    text: str
    traceback: str
    place: str


Answer = Done | Stopped | Failed


def pack_message(request: int, message: Message) -> list[Blob]:
    blobs: list[Blob] = []
    body = {each.name: encode(getattr(message, each.name), blobs) for each in fields(message)}
    return pack_frame([request, type(message).__name__, body], blobs)


def read_message(stream: IO[bytes]) -> tuple[int, Message]:
    content, blobs = read_frame(stream)
    try:
        request, kind, body = content
        return int(request), Message.kinds[kind](**{name: decode(value, blobs) for name, value in body.items()})
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ProtocolError(f"A message cannot be read: {error!r}") from error
