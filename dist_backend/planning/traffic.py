"""How long a call takes when weights have to travel: from RAM, from the disk, or from the other workers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..protocol.codec import Struct
from .cost import ModelShape, Rates, Split, Work, seconds
from .placement import Footprint, Placement
from .plan import Plan

# The assumed read speed of a file that is too large for RAM to cache: a modest SSD's.
DISK_BYTES_A_SECOND = 1e9
# The share of a fetch that computing does not hide, though it runs a block ahead.
_EXPOSED = 0.1
# Passes over an offloaded layer's bytes to unpack it, add its LoRAs and round it again.
_PATCH_PASSES = 40


class TransferSpeeds(Struct):
    """Bytes a second into one device, while all do the same."""

    # From the other workers. Without peer-to-peer this is through the host, and so slower.
    link: float
    # From the host's memory.
    host: float


class Links(NamedTuple):
    # By rank.
    speeds: Sequence[TransferSpeeds]
    # The bytes of RAM that can cache offloaded weights.
    ram: float


class Traffic(NamedTuple):
    """What one rank moves in a call."""

    link_bytes: float
    host_bytes: float
    link_seconds: float
    host_seconds: float
    disk_seconds: float

    @property
    def seconds(self) -> float:
        return self.link_seconds + self.host_seconds + self.disk_seconds


def traffic_of(placement: Placement, footprint: Footprint, links: Links) -> list[Traffic]:
    streamed = [placement.streamed_bytes(footprint, rank) for rank in range(len(placement.kept))]
    # Workers that read the same weights find them in the same cache.
    distinct = sum(streamed) if placement.shards > 1 or placement.stage_blocks else max(streamed)
    disk, link = max(0, distinct - links.ram) / DISK_BYTES_A_SECOND, min(each.link for each in links.speeds)
    found = []
    for rank, (host, speeds) in enumerate(zip(streamed, links.speeds, strict=True)):
        part = placement.part_of(rank)
        moved = placement.used_bytes(footprint, rank) * max(1 - part, part * (placement.shards - 1))
        found.append(Traffic(moved, host, moved and moved / link, host / speeds.host, disk * bool(host)))
    return found


class Call(NamedTuple):
    """A call of a model on a machine."""

    plan: Plan
    footprint: Footprint
    shape: ModelShape
    work: Work
    rates: Rates
    links: Links

    def shared(self, placement: Placement, split: Split) -> float:
        """Its seconds when the split's workers go through the blocks together."""
        plan, work, shape, rates = self.plan, self.work, self.shape, self.rates
        serial, free = replace(rates, overlaps=False), replace(rates, link=math.inf, pair_link=math.inf)
        # For so long the activations occupy the link that the weights need too.
        exchanging = max(0, seconds(plan, split, work, shape, serial) - seconds(plan, split, work, shape, free))
        computing, traffic = seconds(plan, split, work, shape, rates), traffic_of(placement, self.footprint, self.links)
        return max(self._beside(traffic[rank], computing, exchanging) for rank in split.ranks(plan))

    def staged(self, placement: Placement) -> float:
        """Its seconds in exact stages of one worker each, through which its rows follow one another."""
        plan, shape, rates, sizes = self.plan, self.shape, self.rates, self.footprint.blocks
        chunks = row_chunks(self.work.batch, len(plan.devices))
        work, times, first = replace(self.work, batch=math.ceil(self.work.batch / chunks)), [], 0
        for rank, traffic in enumerate(traffic_of(placement, self.footprint, self.links)):
            share = sum(sizes[first : (first := first + placement.stage_blocks[rank])]) / sum(sizes)
            times.append(self._beside(traffic, share * seconds(plan, Split(first=rank), work, shape, rates), 0))
        tokens = shape.tokens(work, Split(), shape.split)
        passing = tokens * shape.width * shape.itemsize / max(rates.link, rates.pair_link) + 2 * rates.latency
        # Each stage also goes through the others' blocks, though it computes nothing there.
        skipping = chunks * shape.blocks * 10 * rates.together.call
        return sum(times) + (len(times) - 1) * passing + (chunks - 1) * max(*times, passing) + skipping

    def _beside(self, traffic: Traffic, computing: float, exchanging: float) -> float:
        # A CPU worker's own core does the copying.
        copying = traffic.host_seconds * (self.plan.devices[0] == "cpu")
        patching = traffic.host_bytes * _PATCH_PASSES * self.rates.alone.byte * bool(self.footprint.unpacking)
        busy, beside = copying + patching + traffic.link_bytes * self.rates.sending, traffic.seconds - copying
        return max(computing + busy + _EXPOSED * beside, beside + exchanging + _EXPOSED * computing)


def row_chunks(rows: int, stages: int) -> int:
    """In how many parts a call's rows go through exact stages."""
    return max(1, min(rows, 2 * stages))
