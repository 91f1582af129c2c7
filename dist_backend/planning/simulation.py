"""What the planner would choose on a cluster, and how much faster than one GPU that would be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import InputError
from ..utils.devices import RESERVED_BYTES
from . import hardware, planner
from .advice import Devices
from .config import ParallelConfig
from .cost import ComputeRates, ModelShape, Rates, Split, Work, seconds
from .hardware import Card, Fabric
from .plan import Machines, Plan, make_plan
from .traffic import Links, TransferSpeeds


@dataclass(frozen=True)
class Cluster:
    gpu: str
    fabric: Fabric
    count: int

    def __post_init__(self) -> None:
        if self.count % self.machine:
            raise InputError(f"{self.count} GPUs are no whole number of machines of {self.machine}. Use a multiple.")

    @property
    def machine(self) -> int:
        return min(self.count, self.fabric.machine)

    def plan(self, config: ParallelConfig) -> Plan:
        devices = tuple(f"cuda:{rank % self.machine}" for rank in range(self.count))
        return make_plan(config, self.count, Machines("on paper", devices, self.machine))

    def rates(self) -> Rates:
        compute, fabric = _compute_rates(self.gpu), self.fabric
        link = min(fabric.pair_link, fabric.link * fabric.machine / self.machine)
        far = fabric.network / self.machine, fabric.network_latency
        return Rates(compute, compute, link, fabric.latency, fabric.pair_link, (), *far)


def _compute_rates(name: str) -> ComputeRates:
    operations, memory, _ = hardware.GPUS[name]
    # A multiply-add is two operations, and a pass reads a byte and writes one.
    speeds = operations * hardware.PRODUCT, operations * hardware.ATTENTION, memory * hardware.MEMORY
    product, attention, byte = (2 / each for each in speeds)
    return ComputeRates(product, attention, byte, hardware.CALL)


def devices_of(cards: Sequence[Card], peer_to_peer: bool) -> Devices:
    """In one desktop with RAM enough. Without peer-to-peer, what goes from card to card crosses PCIe twice."""
    each, link = [_compute_rates(card.name) for card in cards], hardware.HOST_LINK / (1 if peer_to_peer else 2)
    slowest = max(each, key=lambda rates: rates.product)
    speeds = [slowest.product / rates.product for rates in each]
    sizes = [max(0, card.gigabytes * 2**30 - hardware.CONTEXT_BYTES - RESERVED_BYTES) for card in cards]
    links = Links([TransferSpeeds(link, hardware.HOST_LINK)] * len(cards), math.inf)
    return Devices(sizes, Rates(each[0], slowest, link, hardware.FABRICS["pcie"].latency, link, speeds), links)


def best(cluster: Cluster, config: ParallelConfig, work: Work, shape: ModelShape) -> tuple[Split, float, float]:
    """The best split, its seconds a call, and its speed-up. Memory is taken to be enough."""
    plan, rates = cluster.plan(config), cluster.rates()
    splits = planner.allowed(plan, 1, work.batch, everyone=plan.tensor * plan.stages * plan.fsdp > 1)
    first = planner.ranked(plan, planner.with_exchanges(plan, splits, shape), work, shape, rates)[0]
    return first.split, first.seconds, seconds(plan.undivided(), Split(), work, shape, rates) / first.seconds


def speed_up_without_overlap(cluster: Cluster, split: Split, work: Work, shape: ModelShape) -> float:
    """The speed-up of a split as other engines run it, with Ulysses' exchanges and the compute taking turns."""
    plan, rates = cluster.plan(ParallelConfig()), replace(cluster.rates(), overlaps=False)
    return seconds(plan, Split(), work, shape, rates) / seconds(plan, split, work, shape, rates)
