"""One rank of `test_sequence.py`: `python attention_ranks.py RANK SIZE STORE` prints its findings as JSON."""

import functools
import itertools
import json
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist

from comfyui_parallel_dit.benchmarks.yunchang_attention import long_context_attention
from comfyui_parallel_dit.dist_backend.attention.kernels import for_any_shape, torch_cpu
from comfyui_parallel_dit.dist_backend.parallel.group import Group
from comfyui_parallel_dit.dist_backend.parallel.mesh import Mesh
from comfyui_parallel_dit.dist_backend.parallel.ring import ring_attention
from comfyui_parallel_dit.dist_backend.parallel.sequence import SequenceParallelAttention, Tokens
from comfyui_parallel_dit.dist_backend.parallel.stats import CommStats
from comfyui_parallel_dit.dist_backend.parallel.transport.process_groups import HostStagedGroup, ProcessGroups
from comfyui_parallel_dit.dist_backend.parallel.wire import EXACT, WireFormat
from comfyui_parallel_dit.dist_backend.planning.cost import Split
from comfyui_parallel_dit.dist_backend.utils import shares

# For the queries and for the keys: how many tokens are added to the usual number, and whether they are split.
SITES = [((0, True), (0, True)), ((2, True), (0, True)), ((1, False), (0, True)), ((0, True), (1, False))]


def tokens_of(groups, length, is_split=True, speeds=()):
    return Tokens(length, tuple(shares.shares(length, speeds or groups.sequence.size)) if is_split else ())


def own_part(groups, tensor, tokens):
    return tensor.split(list(tokens.counts), 1)[groups.sequence.rank].contiguous() if tokens.counts else tensor


def worst_error(groups, speeds=(), wire=EXACT, gathers_keys=False):
    """Against attention written out in fp64, over sizes from one token and one head up."""
    torch.manual_seed(0)
    worst = 0.0
    for site, length, heads in itertools.product(SITES, (1, 2, 3, 7, 13), (1, 3, 11)):
        queries, keys = (tokens_of(groups, length + more, is_split, speeds) for more, is_split in site)
        whole = [torch.randn(2, each.length, heads, 8) * 2 for each in (queries, keys, keys)]
        q, k, v = map(functools.partial(own_part, groups), whole, (queries, keys, keys))
        across = SequenceParallelAttention(groups, queries, keys, speeds, wire, gathers_keys)
        if length % 2:
            across.send_early("v", v)
        if length % 3:
            across.send_early("k", k)
        out = across.attend(for_any_shape(lambda *call: torch_cpu), q, k, v)
        q, k, v = (each.double().transpose(1, 2) for each in whole)
        expected = own_part(groups, ((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2), queries)
        assert out.shape == expected.shape
        worst = max([worst, *(out - expected).abs().nan_to_num(torch.inf).flatten().tolist()])
    return worst


def against_yunchang(mesh):
    """The largest difference from xDiT's attention, which takes only even shares, under each split."""
    torch.manual_seed(0)
    size, whole, found = mesh.world.size, torch.randn(3, 2, 48, 12, 8) * 2, {}
    for ulysses, exchange in ((6, "qkv"), (3, "qkv"), (2, "qkv"), (1, "qkv"), (6, "keys")):
        groups = mesh.arranged(Split(ring=size // ulysses, ulysses=ulysses))
        own = [own_part(groups, each, tokens := tokens_of(groups, 48)) for each in whole]
        across = SequenceParallelAttention(groups, tokens, tokens, gathers_keys=exchange == "keys")
        ours = across.attend(torch_cpu, *own)
        theirs = long_context_attention(ulysses, size // ulysses, on_gpu=False)(*own)
        found[f"{ulysses} {exchange}"] = float((ours - theirs).abs().max())
    return found


def watch_ring(group):
    """At each kernel call: the foreign key and value tokens in memory, and whether more are on their way."""
    received, transfers, seen = [], [], []
    real = group.exchange

    def exchange(*arguments):
        transfer = real(*arguments)
        received.append(weakref.ref(transfer.incoming))
        transfers.append(weakref.ref(transfer))
        return transfer

    def kernel(q, k, v):
        held = sum(buffer().numel() for buffer in received if buffer() is not None) // (2 * 8)
        seen.append([held, any(each() is not None and each().work is not None for each in transfers)])
        return torch_cpu(q, k, v)

    group.exchange = exchange
    own = torch.randn(1, 10, 1, 8)
    ring_attention(group, own, own, own, [10] * group.size, kernel)
    return seen


def watch_heads(groups):
    """The order of what happens: S for an exchange started, W for one waited for, and K for a kernel call."""
    events, group = [], groups.ring if groups.ring.size > 1 else groups.ulysses
    real = group.exchange

    def exchange(*arguments):
        transfer = real(*arguments)
        events.append("S")
        return SimpleNamespace(wait=lambda: (events.append("W"), transfer.wait())[1])

    def kernel(q, k, v):
        events.append("K")
        return torch_cpu(q, k, v)

    group.exchange, own = exchange, torch.randn(1, 10, 3 * groups.ulysses.size, 8)
    across = SequenceParallelAttention(groups, *[tokens_of(groups, 20)] * 2)
    for role in "vk":
        across.send_early(role, own)
        events.append(" ")
    across.attend(kernel, own, own, own)
    del group.exchange
    return "".join(events)


if __name__ == "__main__":
    # So that heads go in batches even at these sizes, and only the smallest tensors travel together.
    shares._KERNEL_ROWS[False], shares._SMALL_BYTES = 4, 700
    rank, size, stats = int(sys.argv[1]), int(sys.argv[2]), CommStats()
    cpu = torch.device("cpu")
    mesh = Mesh(ProcessGroups("gloo", dist.FileStore(sys.argv[3]), rank, size, cpu), cpu, stats)
    shapes = [
        shape for shape in itertools.product((1, 2), range(1, 7), range(1, 7)) if shape[0] * shape[1] * shape[2] == size
    ]
    errors = {str(shape): worst_error(mesh.arranged(Split(1, *shape))) for shape in shapes}
    flat, staged = mesh.arranged(Split(ulysses=size)), Group(HostStagedGroup(dist.group.WORLD), stats)
    errors["through the host"] = worst_error(replace(flat, ulysses=staged))
    mixed = [mesh.arranged(Split(ring=ring, ulysses=size // ring)) for ring in (2, 3)]
    errors["unequal"] = worst_error(mixed[0], [3, 1, 0.2, 2, 1, 1])
    errors["gathered keys"] = worst_error(mesh.arranged(Split(rows=2, ulysses=3)), [3, 1, 0.2], gathers_keys=True)
    findings = {
        "yunchang": against_yunchang(mesh),
        "staged sum": staged.all_reduce(torch.tensor([1.0, rank])).tolist(),
        "errors": errors,
        "8 bits": [worst_error(groups, wire=WireFormat(in_8_bits=True)) for groups in mixed],
        "heads": [watch_heads(mesh.arranged(Split(rows=3, **{name: 2}))) for name in ("ulysses", "ring")],
        "ring": watch_ring(mesh.arranged(Split(ring=size)).ring),
    }
    print(json.dumps(findings))
    dist.barrier()
    dist.destroy_process_group()
