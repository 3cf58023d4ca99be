"""Energy by region of a PyTorch program, with no profiler.

tracemerge record -- python train.py
tracemerge merge power.parquet
"""

import torch

import tracemerge

wait = torch.cuda.synchronize
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(8192, 4096, device="cuda")


@tracemerge.region("step", wait)
def step():
    with tracemerge.region("forward", wait):
        loss = model(batch).square().mean()
    with tracemerge.region("backward", wait):
        loss.backward()
    with tracemerge.region("optimizer", wait):
        optimizer.step()
        optimizer.zero_grad()


for _ in range(30):
    step()
