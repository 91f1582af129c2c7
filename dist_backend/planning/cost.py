"""How long a forward takes under a split, from the model's shape and the machine's measured rates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..protocol.codec import Struct
from ..utils.shares import head_batches
from .plan import Plan

# Passes over a tensor of the model's width for each attention (norms, rope, modulation, residuals), and over each
# hidden layer; and torch calls for each of the two.
_ATTENTION_PASSES = 24
_HIDDEN_PASSES = 2
_CALLS = 60
# The short probes are noisy, so smaller differences between workers are not believed.
_UNEQUAL = 1.4


class Split(Struct):
    """How the workers with the same weights share one request. Any that are left over idle."""

    # Each job is a separate sampling, whose workers share out its batch rows and tokens.
    jobs: int = 1
    rows: int = 1
    ring: int = 1
    ulysses: int = 1

    @property
    def workers(self) -> int:
        return self.jobs * self.rows * self.ring * self.ulysses

    def busy(self, plan: Plan) -> int:
        """How many workers compute, counting every pipeline stage and tensor-parallel rank."""
        return self.workers * plan.tensor * plan.stages

    def by_sequence_rank(self, plan: Plan, values: Sequence[float]) -> list[list[float]]:
        """The busy workers' `values`, grouped by their rank in the sequence (ring and Ulysses)."""
        size, busy = self.ring * self.ulysses, list(enumerate(values[: self.busy(plan)]))
        return [[value for rank, value in busy if rank // plan.tensor % size == at] for at in range(size)]

    def __str__(self) -> str:
        names = {"samplings": self.jobs, "batch rows": self.rows, "ring": self.ring, "Ulysses": self.ulysses}
        return " x ".join(f"{name} {degree}" for name, degree in names.items() if degree > 1) or "one worker"


class Work(Struct):
    batch: int
    # Tokens in each stream of one row.
    lengths: Mapping[str, int]
    # How many conditionings keep stale keys or caches, and how many tensors the caches keep for each token.
    conditionings: int = 1
    kept: int = 0
    # Fast attention needs every token and row of its heads on one worker, and NAG every row.
    ulysses_only: bool = False


class LayerShape(Struct):
    """The sizes of `count` identical attentions, or feed-forwards (which have no keys)."""

    count: int
    queries: Sequence[str]
    keys: Sequence[str]
    heads: int
    # The width between the layers, and the multiply-adds for each token of the queries and of the keys.
    inner: int
    for_query: int
    for_key: int


class ModelShape(Struct):
    terms: Sequence[LayerShape]
    # The streams that are shared out.
    split: Sequence[str]
    blocks: int
    width: int
    itemsize: int

    def tokens(self, work: Work, split: Split, streams: Sequence[str] | None = None) -> int:
        """The most tokens that any worker has, summed over its batch rows."""
        parts = split.ring * split.ulysses
        lengths = {name: work.lengths.get(name, 0) for name in streams or work.lengths}
        each = sum(math.ceil(length / parts) if name in self.split else length for name, length in lengths.items())
        return math.ceil(work.batch / split.rows) * each


class ComputeRates(Struct):
    """Seconds for a multiply-add in a matrix product and in attention, for a byte of a pass, and for a torch call."""

    product: float
    attention: float
    byte: float
    call: float


class Rates(Struct):
    alone: ComputeRates
    # The slowest worker's rates while all compute. They differ from `alone`, as CPU workers may share cores.
    together: ComputeRates
    # Bytes a second out of each worker while all send, and the seconds that an empty exchange takes.
    link: float
    latency: float
    # Bytes a second while only two workers send, which is more if the links share a bus.
    pair_link: float = 0
    # Each rank's speed, relative to the slowest.
    speeds: Sequence[float] = ()
    # `link` and `latency` are inside a machine. These are between machines, while all their workers send.
    far_link: float = 0
    far_latency: float = 0
    # Whether exchanges travel while the workers compute, as ours do.
    overlaps: bool = True

    def along_ring(self, plan: Plan, split: Split) -> tuple[float, float]:
        """The speed and the latency of the ring's slowest hop. Only the workers at a machine's edge send across."""
        edge, size = split.ulysses * plan.tensor, plan.machine_size
        if split.busy(plan) <= size or size % (split.ring * edge) == 0:
            return self.link, self.latency
        far = self.far_link * size / edge
        return (far if edge == size else min(far, self.link)), self.far_latency

    def gain(self, plan: Plan, split: Split) -> float:
        """How much faster than the slowest device the split's workers are, with shares that follow their speeds."""
        if max(self.speeds, default=1) < _UNEQUAL:
            return 1
        each = list(map(min, split.by_sequence_rank(plan, self.speeds)))
        return sum(each) / len(each) if plan.by_speed else min(each)

    def compute(self, busy: int, workers: int, gain: float) -> ComputeRates:
        pairs = zip(vars(self.alone).values(), (each / gain for each in vars(self.together).values()), strict=True)
        return ComputeRates(*(max(min(alone, together), together * busy / workers) for alone, together in pairs))


def seconds(plan: Plan, split: Split, work: Work, shape: ModelShape, rates: Rates) -> float:
    busy, workers = split.busy(plan), len(plan.devices)
    compute = rates.compute(busy, workers, rates.gain(plan, split))
    rates = replace(rates, link=max(rates.link, min(rates.pair_link, rates.link * plan.machine_size / busy)))
    total = sum(term.count * _term_seconds(term, plan, split, work, shape, compute, rates) for term in shape.terms)
    latency = rates.far_latency if busy > plan.machine_size else rates.latency
    total += shape.blocks * latency * (split.jobs * split.rows > 1) + latency * (split.workers > 1)
    chunks = plan.patches or plan.stages
    return total * (chunks + plan.stages - 1) / (chunks * plan.stages)


def _term_seconds(
    term: LayerShape, plan: Plan, split: Split, work: Work, shape: ModelShape, compute: ComputeRates, rates: Rates
) -> float:
    size, inner = shape.itemsize, term.inner / plan.tensor
    queries = shape.tokens(work, split, term.queries)
    keys = shape.tokens(work, split, term.keys) if term.keys else 0
    total = (queries * term.for_query + keys * term.for_key) / plan.tensor * compute.product
    passes = _ATTENTION_PASSES * shape.width if term.keys else _HIDDEN_PASSES * inner
    # The weights are read once however few the tokens.
    total += (queries * passes + (term.for_query + term.for_key) / plan.tensor) * size * compute.byte
    total += _CALLS * compute.call
    if plan.tensor > 1:
        total += 2 * (1 - 1 / plan.tensor) * queries * shape.width * size / rates.link + 2 * rates.latency
    if not term.keys:
        return total
    all_keys = sum(work.lengths.get(name, 0) for name in term.keys)
    attending, parts = 2 * queries * all_keys * inner * compute.attention, split.ring * split.ulysses
    if parts == 1 or term.keys[0] not in shape.split:
        return total + attending
    ring_link, ring_latency = rates.along_ring(plan, split)
    if term.queries[0] not in shape.split:
        return total + attending / parts + (parts - 1) * queries * inner * 4 / ring_link + ring_latency
    heads = math.ceil(term.heads / plan.tensor)
    # The busiest worker's share of the heads, against an even one.
    busiest = math.ceil(heads / split.ulysses) * split.ulysses / heads
    attending, on_gpu = attending * busiest, plan.devices[0] != "cpu"
    all_queries, own_heads = queries * split.ulysses * split.rows // work.batch, math.ceil(heads / split.ulysses)
    # The share of the attention that overlaps with exchanges of other batches of heads.
    beside = (1 - 1 / head_batches(all_queries, own_heads, on_gpu)) * rates.overlaps
    link, ring_link = (each * (size if plan.in_8_bits else 1) for each in (rates.link, ring_link))
    # The values and the keys leave while the next projection is computed.
    early = queries * term.for_query / plan.tensor * compute.product * rates.overlaps
    total += attending
    if split.ulysses > 1:
        moved = 2 * (queries + keys) * inner * size
        sending = moved * busiest * (1 - 1 / split.ulysses) / link
        sending -= min(sending / 2, early)
        total += sending - beside * min(sending, attending) + moved * compute.byte + 4 * rates.latency
    # A hop overlaps attention to the previous hop's keys, and in a ring of two also to its own first heads.
    hidden = attending / split.ring * (1 + beside * (split.ring == 2))
    hidden += early * (split.ring == 2 and split.ulysses == 1)
    hop = max(0, 2 * keys * inner * size * busiest / ring_link - hidden)
    merging = 8 * queries * inner * 4 * compute.byte + 2 * ring_latency
    return total + (split.ring - 1) * (hop + merging * (1 if split.ring == 2 else 2))
