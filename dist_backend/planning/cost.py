"""How long a forward takes under a split, from the model's shape and the machine's measured rates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..protocol.codec import Struct
from ..utils.shares import head_batches
from .config import EXCHANGES, FROM_HIDDEN_STATE
from .plan import Plan

# Passes over a tensor of the model's width for each attention (norms, rope, modulation, residuals), and over each
# hidden layer; and torch calls for each of the two.
_ATTENTION_PASSES = 24
_HIDDEN_PASSES = 2
_CALLS = 60
# Passes over the keys for their norm and rope.
_KEY_PASSES = 8
# The share of the other worker's tokens that is computed on while the rest of a swap travels.
_FIRST_PIECE = 2 / 3
# The request and the layers outside the blocks, which no split shares out, as a number of torch calls.
_OUTER_CALLS = 250
# The short probes are noisy, so smaller differences between workers are not believed.
_UNEQUAL = 1.4


class Split(Struct):
    """How the workers with the same weights share one request. Any that are left over idle."""

    # Each job is a separate sampling, whose workers share out its batch rows and tokens.
    jobs: int = 1
    rows: int = 1
    ring: int = 1
    ulysses: int = 1
    # What the Ulysses group sends: one of `EXCHANGES`.
    exchange: str = "qkv"
    # The lowest rank that computes.
    first: int = 0

    @property
    def workers(self) -> int:
        return self.jobs * self.rows * self.ring * self.ulysses

    def busy(self, plan: Plan) -> int:
        """How many workers compute, counting every pipeline stage and tensor-parallel rank."""
        return self.workers * plan.tensor * plan.stages

    def ranks(self, plan: Plan) -> range:
        return range(self.first, self.first + self.busy(plan))

    def team(self, plan: Plan, job: int) -> range:
        """The ranks that compute one of the jobs, where there are no stages."""
        size = self.busy(plan) // self.jobs
        return self.ranks(plan)[job * size :][:size]

    def by_sequence_rank(self, plan: Plan, values: Sequence[float]) -> list[list[float]]:
        """The busy workers' `values`, grouped by their rank in the sequence (ring and Ulysses)."""
        size, busy = self.ring * self.ulysses, list(enumerate(values[self.first :][: self.busy(plan)]))
        return [[value for rank, value in busy if rank // plan.tensor % size == at] for at in range(size)]

    def __str__(self) -> str:
        names = {"{} results side by side": self.jobs, "batch rows {}": self.rows}
        names |= {"ring {}": self.ring, "Ulysses {}": self.ulysses}
        degrees = " x ".join(name.format(degree) for name, degree in names.items() if degree > 1)
        return (degrees or "one worker") + EXCHANGES[self.exchange]


class Work(Struct):
    batch: int
    # Tokens in each stream of one row.
    lengths: Mapping[str, int]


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
    # How many heads of the queries share one of the keys. `heads` counts those of the keys.
    group: int = 1


class ModelShape(Struct):
    terms: Sequence[LayerShape]
    # The streams that are shared out.
    split: Sequence[str]
    blocks: int
    width: int
    itemsize: int
    # Those of `FROM_HIDDEN_STATE` that suit its attentions.
    swaps: Sequence[str] = ()
    # The time that its attention kernel takes, where that of the probes takes 1.
    attention_time: float = 1
    # Whether one layer makes the queries and the keys, and whether an attention joins several streams' tokens.
    is_fused: bool = False
    is_joint: bool = False
    # Whether its values and keys leave before its queries are computed. That takes a recording of the block.
    sends_early: bool = True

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

    def times(self, factor: float) -> "ComputeRates":
        return ComputeRates(*(each * factor for each in vars(self).values()))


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
    # Seconds of computing that a worker loses for each byte that it sends. A CPU worker's own core moves the bytes.
    sending: float = 0

    def along_ring(self, plan: Plan, split: Split) -> tuple[float, float]:
        """The speed and the latency of the ring's slowest hop. Only the workers at a machine's edge send across."""
        edge, size = split.ulysses * plan.tensor, plan.machine_size
        if split.busy(plan) <= size or size % (split.ring * edge) == 0:
            return self.link, self.latency
        far = self.far_link * size / edge
        return (far if edge == size else min(far, self.link)), self.far_latency

    @property
    def believed_speeds(self) -> Sequence[float]:
        """Empty if the workers count as equal."""
        return self.speeds if max(self.speeds, default=1) >= _UNEQUAL else ()

    def with_shares_of_at_most(self, limits: Sequence[float]) -> "Rates":
        """As if the workers were equal, and as fast as they are together when each has that part of the tokens."""
        speeds = self.believed_speeds or [1] * len(limits)
        slowest = max(limit * len(limits) / sum(limits) / speed for limit, speed in zip(limits, speeds, strict=True))
        return replace(self, alone=self.together.times(slowest), together=self.together.times(slowest), speeds=())

    def gain(self, plan: Plan, split: Split) -> float:
        """How much faster than the slowest device the split's workers are, with shares that follow their speeds."""
        if not self.believed_speeds:
            return 1
        if split.jobs > 1 and plan.stages == 1:
            # Each team goes at its own pace.
            teams = (replace(split, jobs=1, first=split.team(plan, job).start) for job in range(split.jobs))
            return sum(self.gain(plan, each) for each in teams) / split.jobs
        each = list(map(min, split.by_sequence_rank(plan, self.speeds)))
        return sum(each) / len(each) if plan.by_speed else min(each)

    def compute(self, busy: int, workers: int, gain: float) -> ComputeRates:
        pairs = zip(vars(self.alone).values(), (each / gain for each in vars(self.together).values()), strict=True)
        return ComputeRates(*(max(min(alone, together), together * busy / workers) for alone, together in pairs))


def seconds(plan: Plan, split: Split, work: Work, shape: ModelShape, rates: Rates) -> float:
    busy, workers = split.busy(plan), len(plan.devices)
    if split.first and (speeds := rates.believed_speeds):
        rates = replace(rates, alone=rates.alone.times(speeds[0] / speeds[split.first]))
    compute = rates.compute(busy, workers, rates.gain(plan, split))
    rates = replace(rates, link=max(rates.link, min(rates.pair_link, rates.link * plan.machine_size / busy)))
    total = sum(term.count * _term_seconds(term, plan, split, work, shape, compute, rates) for term in shape.terms)
    latency = rates.far_latency if busy > plan.machine_size else rates.latency
    total += shape.blocks * latency * (split.jobs * split.rows > 1) + latency * (split.workers > 1)
    chunks = plan.patches or plan.stages
    return total * (chunks + plan.stages - 1) / (chunks * plan.stages) + _OUTER_CALLS * compute.call


def _term_seconds(
    term: LayerShape, plan: Plan, split: Split, work: Work, shape: ModelShape, compute: ComputeRates, rates: Rates
) -> float:
    size, inner = shape.itemsize, term.inner / plan.tensor
    queries = shape.tokens(work, split, term.queries)
    keys = shape.tokens(work, split, term.keys) if term.keys else 0
    total = (queries * term.for_query + keys * term.for_key) / plan.tensor * compute.product
    passes = _ATTENTION_PASSES * shape.width if term.keys else _HIDDEN_PASSES * inner
    # The weights are read however few the tokens. A CPU's matrix product also makes a packed copy of them.
    weights = (term.for_query + term.for_key) / plan.tensor * (2 if plan.devices[0] == "cpu" else 1)
    total += (queries * passes + weights) * size * compute.byte
    total += _CALLS * compute.call
    if plan.tensor > 1:
        total += 2 * (1 - 1 / plan.tensor) * queries * shape.width * size / rates.link + 2 * rates.latency
    if not term.keys:
        return total
    all_keys = sum(work.lengths.get(name, 0) for name in term.keys)
    attending = 2 * queries * all_keys * inner * compute.attention * shape.attention_time
    parts = split.ring * split.ulysses
    if parts == 1 or term.keys[0] not in shape.split:
        return total + attending
    ring_link, ring_latency = rates.along_ring(plan, split)
    if term.queries[0] not in shape.split:
        return total + attending / parts + (parts - 1) * queries * inner * 4 / ring_link + ring_latency
    return total + _split_attention_seconds(term, plan, split, work, shape, compute, rates, attending)


def _split_attention_seconds(
    term: LayerShape,
    plan: Plan,
    split: Split,
    work: Work,
    shape: ModelShape,
    compute: ComputeRates,
    rates: Rates,
    attending: float,
) -> float:
    """The attention itself, the copies that its exchange makes, and the waiting that no computing hides."""
    size, inner, on_gpu = shape.itemsize, term.inner / plan.tensor, plan.devices[0] != "cpu"
    queries, keys = (shape.tokens(work, split, each) for each in (term.queries, term.keys))
    # The bytes of this worker's queries, and of its keys.
    q, k = queries * inner * size, keys * inner / term.group * size
    # The seconds of their projections, beside which something else can travel.
    for_q, for_k = (each / size * shape.width * compute.product * rates.overlaps for each in (q, k))
    heads, row = math.ceil(term.heads / plan.tensor), queries * split.rows // work.batch
    # The busiest worker's share of the heads, against an even one.
    busiest = math.ceil(heads / split.ulysses) * split.ulysses / heads
    merging, packing = 8 * queries * inner * 4 * compute.byte, size if plan.in_8_bits else 1

    def moving(sent: float, beside: float, least: float = 0, link: float = rates.link) -> float:
        """The cost of sending those bytes `beside` so many seconds of work. The share `least` is never hidden."""
        sent /= packing
        return max(sent / link - beside, least * sent / link, sent * rates.sending)

    # Those of the projections that come after the first tensor has left.
    early = (for_q + for_k) * shape.sends_early
    batches = head_batches(row * split.ulysses, math.ceil(heads / split.ulysses), on_gpu)
    # The share of the attention that overlaps with exchanges of other batches of heads.
    share = (1 - 1 / batches) * rates.overlaps
    if split.exchange in FROM_HIDDEN_STATE and term.queries == term.keys:
        hidden, projections = queries * shape.width * size, for_q + 2 * for_k
        copies = 2 * hidden * compute.byte + 2 * rates.latency
        if split.exchange == "recompute":
            more = 2 * for_k + _KEY_PASSES * k * compute.byte + merging
            beside = projections + attending / 2 + _FIRST_PIECE * (attending / 2 + 2 * for_k)
            return attending + copies + more + moving(hidden, beside)
        swapping = moving(hidden, (projections if shape.is_fused else for_q) * (1 + _FIRST_PIECE) / 2)
        returning = moving(q / 2, 0) if shape.is_joint else moving(q / 2, share * attending, 1 / batches)
        more = projections * (busiest - 1) + (2 * (q + 2 * k) + 3 * q) * compute.byte + 4 * rates.latency
        return attending * busiest + copies + more + swapping + returning
    if split.exchange == "keys":
        batches = head_batches(row, heads, on_gpu)
        beside = early + attending * (1 - 1 / batches)
        copies = (4 * k * split.ulysses + q) * compute.byte + 2 * rates.latency
        return attending + copies + moving(2 * k * (split.ulysses - 1), beside)
    total = attending = attending * busiest
    if split.ulysses > 1:
        sent = 2 * (q + k) * busiest * (1 - 1 / split.ulysses)
        total += moving(sent, early + share * attending, q / (q + k) / batches)
        total += 2 * (q + k) * compute.byte + 4 * rates.latency
    ring_link, ring_latency = rates.along_ring(plan, split)
    # A hop overlaps attention to the previous hop's keys, and in a ring of two also to its own first heads.
    beside = attending / split.ring * (1 + share * (split.ring == 2))
    beside += early * (split.ring == 2 and split.ulysses == 1)
    hop = moving(2 * k * busiest, beside, link=ring_link)
    return total + (split.ring - 1) * (hop + (merging + 2 * ring_latency) * (1 if split.ring == 2 else 2))
