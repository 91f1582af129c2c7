"""What the planner would choose on a cluster, and how much faster than one GPU that would be."""

from dataclasses import dataclass, replace

from ..errors import InputError
from . import hardware, planner
from .config import ParallelConfig
from .cost import ComputeRates, ModelShape, Rates, Split, Work, seconds
from .hardware import Fabric
from .plan import Machines, Plan, make_plan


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
        (operations, memory), fabric = hardware.GPUS[self.gpu], self.fabric
        # A multiply-add is two operations, and a pass reads a byte and writes one.
        speeds = operations * hardware.PRODUCT, operations * hardware.ATTENTION, memory * hardware.MEMORY
        product, attention, byte = (2 / each for each in speeds)
        compute = ComputeRates(product, attention, byte, hardware.CALL)
        link = min(fabric.pair_link, fabric.link * fabric.machine / self.machine)
        far = fabric.network / self.machine, fabric.network_latency
        return Rates(compute, compute, link, fabric.latency, fabric.pair_link, (), *far)


def best(cluster: Cluster, config: ParallelConfig, work: Work, shape: ModelShape) -> tuple[Split, float, float]:
    """The best split, its seconds a call, and its speed-up. Memory is taken to be enough."""
    plan, rates = cluster.plan(config), cluster.rates()
    splits = planner.allowed(plan, 1, work.batch, everyone=plan.tensor * plan.stages * plan.fsdp > 1)
    first = planner.ranked(plan, planner.with_exchanges(plan, splits, shape), work, shape, rates, lambda split: 0, 0)[0]
    return first.split, first.seconds, seconds(plan.undivided(), Split(), work, shape, rates) / first.seconds


def speed_up_without_overlap(cluster: Cluster, split: Split, work: Work, shape: ModelShape) -> float:
    """The speed-up of a split as other engines run it, with Ulysses' exchanges and the compute taking turns."""
    plan, rates = cluster.plan(ParallelConfig()), replace(cluster.rates(), overlaps=False)
    return seconds(plan, Split(), work, shape, rates) / seconds(plan, split, work, shape, rates)
