"""one_rank.py BACKEND STEPS: one rank of sharded Llama training, alone on one GPU.

With `fake` it is rank 0 of 8 in PyTorch's fake process group, whose collectives move nothing, and with `nccl` a world
of 1. A profiler that waits for cudaProfilerStart sees 30 steps.
"""

import sys

import torch
import torch.distributed as dist
from models import llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

backend, steps = sys.argv[1], int(sys.argv[2])
world = 8 if backend == "fake" else 1
dist.init_process_group(backend, rank=0, world_size=world, store=FakeStore() if backend == "fake" else dist.HashStore())
torch.manual_seed(1)
model, mesh = llama(2048, 6), init_device_mesh("cuda", (world,))
for part in [*model.model.layers, model]:
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
tokens = torch.randint(32000, (4, 2048), device="cuda")
for step in range(steps):
    if step == 10:
        torch.cuda.profiler.start()
    if step == 40:
        torch.cuda.profiler.stop()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    if step % 20 == 0:
        print("loss", loss.item(), flush=True)
