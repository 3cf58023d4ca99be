"""Programs that waste energy in ordinary ways, on which neither the model of savings nor the prior was developed.

Each function returns the step. With `change`, it makes the one change that the advice of that code names.
Weights and data are random.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from .training import trainer


def neox(change=None, batch=8, length=1024, width=2048):
    """A language model with attention written out, checkpointing, and PyTorch's default AdamW."""
    config = hf.GPTNeoXConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=4,
        num_attention_heads=width // 128,
        vocab_size=8192,
        use_cache=False,
        attn_implementation="sdpa" if change == "unfused_attention" else "eager",
    )
    model, tokens = hf.GPTNeoXForCausalLM(config).train(), torch.randint(config.vocab_size, (batch, length))
    if change != "recomputation":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fused = True if change == "unfused_optimizer" else None
    return trainer(model, lambda: model(input_ids=tokens, labels=tokens).loss, fused=fused)


def neural_field(change=None, points=131072, width=1024):
    """A perceptron with sines that is fitted to a signal, in single precision."""
    layers = nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise([64, *[width] * 5, 8]))
    places, values = torch.randn(points, 64), torch.randn(points, 8)

    def loss():
        hidden = places
        for layer in layers[:-1]:
            hidden = torch.sin(layer(hidden))
        return F.mse_loss(layers[-1](hidden), values)

    train = trainer(layers, loss, dtype=None, fused=True)

    def step():
        torch.set_float32_matmul_precision("high" if change == "full_precision_products" else "highest")
        train()
        torch.set_float32_matmul_precision("highest")

    return step


class ModulatedBlock(nn.Module):
    """A diffusion transformer's block, whose norms are shifted, scaled and gated by a condition."""

    def __init__(self, width):
        super().__init__()
        self.modulation, self.qkv, self.out = (nn.Linear(width, times * width) for times in (6, 3, 1))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(condition)).chunk(6, -1)
        qkv = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        heads = F.scaled_dot_product_attention(*qkv.unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4))
        x = x + gate * self.out(heads.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)


def diffusion(change=None, batch=96, width=1152):
    """A diffusion transformer, in eager mode."""
    blocks = nn.ModuleList(ModulatedBlock(width) for _ in range(6))
    # Every block's input needs a gradient, so that one compiled graph serves them all.
    noisy, condition = torch.randn(batch, 256, width, requires_grad=True), torch.randn(batch, 1, width)
    for block in blocks if change == "unfused_elementwise" else ():
        block.compile()

    def loss():
        x, noisy.grad = noisy, None
        for block in blocks:
            x = block(x, condition)
        return x.square().mean()

    return trainer(blocks, loss, fused=True)


class Batches(torch.utils.data.IterableDataset):
    """Images that are augmented on the host, a batch at a time."""

    def __init__(self, batch):
        self.images = np.random.default_rng(0).integers(256, size=(batch, 3, 64, 64), dtype=np.uint8)

    def __iter__(self):
        generator = np.random.default_rng(1)
        while True:
            noise = generator.standard_normal(self.images.shape, np.float32)
            yield np.clip(self.images[..., ::-1] + 8 * noise, 0, 255).astype(np.uint8)


def vgg(change=None, batch=128):
    """A convolutional classifier whose data are prepared in the training process."""
    import timm

    labels = torch.randint(1000, (batch,))
    model = timm.create_model("vgg13").to(labels.device, memory_format=torch.channels_last)
    workers = 6 if change == "gpu_waits" else 0
    with torch.device("cpu"):
        batches = iter(torch.utils.data.DataLoader(Batches(batch), batch_size=None, num_workers=workers))

    def loss():
        images = F.interpolate(next(batches).to(labels.device) / 255, size=224)
        return F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), labels)

    return trainer(model, loss, fused=True)


def rollout(change=None, agents=256, moves=20):
    """A small policy steers simulated pendulums. The GPU waits for the host's launches."""
    policy = nn.Sequential(nn.Linear(3, 256), nn.LayerNorm(256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
    policy.append(nn.Linear(256, 1))
    episodes, agents = (1, 2 * agents) if change == "small_batch" else (2, agents)
    start, returns = torch.randn(2, agents, 1), torch.zeros(agents, 1)

    @torch.no_grad()
    def step():
        for _ in range(episodes):
            angle, speed = start
            for _ in range(moves):
                torque = policy(torch.cat([angle.cos(), angle.sin(), speed], 1)).clamp(-2, 2)
                speed = (speed + 0.75 * angle.sin() + 0.15 * torque).clamp(-8, 8)
                angle = angle + 0.05 * speed
                returns.mul_(0.99).sub_(angle.square() + 0.1 * speed.square())

    if change != "gpu_waits":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keep_alive=step: graph.replay()


def sinkhorn(change=None, points=4096, iterations=100):
    """Optimal transport by scaling a kernel's rows and columns, with a test for convergence in every iteration."""
    sources, targets = torch.rand(2, 2, points, 2)
    kernel, mass = torch.exp(-torch.cdist(sources, targets) / 0.05), torch.full((2, points, 1), 1 / points)
    every = 20 if change == "gpu_waits" else 1

    def step():
        rows = mass
        for iteration in range(1, iterations + 1):
            columns = mass / (kernel.mT @ rows)
            before, rows = rows, mass / (kernel @ columns)
            change_of_rows = (rows - before).abs().max()
            if iteration % every == 0 and change_of_rows < 0:  # never, so that all variants do the same work
                break

    return step
