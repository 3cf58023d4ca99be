"""full.py STEPS: deterministic training of a Llama that takes 59 GB. Prints a hash of its weights.

A profiler that waits for cudaProfilerStart sees only 8 steps.
"""

import hashlib
import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.manual_seed(0)
torch.set_default_device("cuda")
config = LlamaConfig(hidden_size=3072, intermediate_size=8448, num_hidden_layers=20, num_attention_heads=24,
                     num_key_value_heads=6, vocab_size=32000, use_cache=False)  # fmt: skip
model, tokens = LlamaForCausalLM(config), torch.randint(32000, (4, 2048))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
for step in range(int(sys.argv[1])):
    if step == 6:
        torch.cuda.profiler.start()
    if step == 14:
        torch.cuda.profiler.stop()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
digest = hashlib.sha256()
for weights in model.parameters():
    digest.update(weights.detach().cpu().numpy())
print("weights", digest.hexdigest())
