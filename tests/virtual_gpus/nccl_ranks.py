"""One rank of `test_nccl.py`: `nccl_ranks.py SCENARIO RANK SIZE RENDEZVOUS_FILE`."""

import os
import sys

import torch
import torch.distributed as dist


def exchanges(rank, size):
    counts = [rank + 1] * size
    arrived = torch.empty(sum(range(size + 1)), device="cuda")
    sent = torch.full([sum(counts)], rank + 1.0, device="cuda")
    dist.all_to_all_single(arrived, sent, list(range(1, size + 1)), counts)
    dist.all_reduce(total := arrived.half())
    dist.all_gather_single(gathered := total.new_empty(size), total[-1:] + rank)
    print(arrived.int().tolist(), gathered.int().tolist())


def other_sizes(rank, size):
    dist.all_reduce(torch.ones(3 + rank, device="cuda"))


def other_calls(rank, size):
    ones = torch.ones(2, device="cuda")
    dist.all_gather_single(ones.new_empty(4), ones) if rank else dist.all_reduce(ones)


def other_orders(rank, size):
    groups, ones = [dist.new_group(), dist.new_group()], [torch.ones(1, device="cuda") for _ in range(2)]
    for order in ((0, 1), (rank, 1 - rank)):
        for work in [dist.all_reduce(ones[at], group=groups[at], async_op=True) for at in order]:
            work.wait()


def both_send_first(rank, size):
    ones = torch.ones(1, device="cuda")
    dist.send(ones, 1 - rank)
    dist.recv(ones, 1 - rank)


def one_gpu(rank, size):
    dist.all_reduce(torch.ones(1, device="cuda:0"))


if __name__ == "__main__":
    scenario, rank, size, path = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{path}", rank=rank, world_size=size)
    globals()[scenario](rank, size)
    torch.cuda.synchronize()
    print("finished", flush=True)
    os._exit(0)
