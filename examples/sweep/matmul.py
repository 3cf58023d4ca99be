"""The same products in batches of different sizes. Which size costs least?

tracemerge sweep --vary rows=64,512,4096 --region multiply -- python matmul.py {rows}
"""

import sys

import torch

import tracemerge

rows, width, total = int(sys.argv[1]), 8192, 2**22
weights = torch.randn(width, width, device="cuda", dtype=torch.bfloat16)
batch = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
batch @ weights  # loads the kernel
torch.cuda.synchronize()
with tracemerge.region("multiply"):
    for _ in range(total // rows):
        batch @ weights
    torch.cuda.synchronize()
