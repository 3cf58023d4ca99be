"""Training steps of many sorts of model. Weights and data are random. Each function returns the step."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


def trainer(model, loss, dtype=torch.bfloat16, optimizer=torch.optim.AdamW, clip=False, **options):
    """Make a step of this loss under autocast to `dtype`, or with none in full precision."""
    optimizer = optimizer(model.parameters(), lr=1e-5, **options)

    def step():
        with torch.cuda.nvtx.range("forward"), torch.autocast("cuda", dtype, enabled=dtype is not None):
            value = loss()
        with torch.cuda.nvtx.range("backward"):
            value.backward()
        with torch.cuda.nvtx.range("optimizer"):
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return step


def language_model(model, batch, length, **options):
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return trainer(model.train(), lambda: model(input_ids=tokens, labels=tokens).loss, **options)


def classifier(architecture, batch, layout=torch.contiguous_format, **options):
    import timm

    images, labels = torch.randn(batch, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (batch,))
    model = timm.create_model(architecture).to(images.device, memory_format=layout)
    return trainer(model, lambda: F.cross_entropy(model(images), labels), **options)


def bert():
    config = hf.BertConfig(hidden_size=1024, num_hidden_layers=6, num_attention_heads=16, intermediate_size=4096)
    return language_model(hf.BertForMaskedLM(config), 48, 512, clip=True)


def gpt2():
    """With attention written out, in half precision."""
    config = hf.GPT2Config(n_layer=4, use_cache=False, attn_implementation="eager")
    return language_model(hf.GPT2LMHeadModel(config), 12, 1024, dtype=torch.float16, fused=True)


def gemma():
    """Wide, with weights in bfloat16 and no autocast."""
    config = hf.GemmaConfig(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=3, num_attention_heads=32, num_key_value_heads=8,
        head_dim=128, vocab_size=48000, use_cache=False,
    )  # fmt: skip
    return language_model(hf.GemmaForCausalLM(config).bfloat16(), 3, 2048, dtype=None, fused=True)


class Block(nn.Module):
    """A plain transformer layer."""

    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(F.gelu(self.up(self.norms[1](x)))), 0.1, self.training)


def compiled():
    layers = nn.Sequential(*(torch.compile(Block(1280)) for _ in range(4)))
    model = nn.ModuleList([nn.Embedding(24000, 1280), layers, nn.Linear(1280, 24000)])
    tokens = torch.randint(24000, (24, 1024))
    loss = torch.compile(lambda x: F.cross_entropy(model[2](x).flatten(0, 1).float(), tokens.flatten()))
    return trainer(model, lambda: loss(layers(model[0](tokens))), fused=True)


def resnet():
    return classifier("resnet50", 160, torch.channels_last, optimizer=torch.optim.SGD, momentum=0.9)


def convnext():
    """With depthwise convolutions."""
    return classifier("convnext_tiny", 96, dtype=torch.float16)


def mobilenet():
    """In single precision, with channels first."""
    return classifier("mobilenetv2_100", 160, dtype=None, optimizer=torch.optim.RMSprop)


def unet():
    """Convolutions in TF32, with group norms and upsampling."""

    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(16, outputs), nn.SiLU())

    down = nn.ModuleList([stage(4, 128), stage(128, 256), stage(256, 512)])
    up = nn.ModuleList([stage(512 + 256, 256), stage(256 + 128, 128)])
    model, images = nn.ModuleList([down, up, nn.Conv2d(128, 4, 1)]), torch.randn(24, 4, 128, 128)

    def loss():
        x, skipped = down[0](images + torch.randn_like(images)), []
        for one in down[1:]:
            skipped.append(x)
            x = one(F.max_pool2d(x, 2))
        for one in up:
            x = one(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skipped.pop()], 1))
        return F.mse_loss(model[2](x), images)

    return trainer(model, loss, dtype=None)


def lstm():
    model = nn.ModuleList([nn.Embedding(20000, 1024), nn.LSTM(1024, 1024, 2), nn.Linear(1024, 20000)])
    tokens = torch.randint(20000, (96, 192))

    def loss():
        return F.cross_entropy(model[2](model[1](model[0](tokens))[0]).flatten(0, 1), tokens.flatten())

    return trainer(model, loss, dtype=None, clip=True)


def recommender():
    """Tables of embeddings, and products in TF32."""
    torch.backends.cuda.matmul.allow_tf32 = True
    tables = nn.ModuleList(nn.EmbeddingBag(400_000, 128, mode="sum") for _ in range(8))
    top = nn.Sequential(nn.Linear(1024 + 64, 2048), nn.ReLU(), nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 1))
    ids, clicks = torch.randint(400_000, (8, 65536, 12)), torch.rand(65536, 1)

    def loss():
        x = torch.stack([table(own) for table, own in zip(tables, ids, strict=True)], 1)
        return F.binary_cross_entropy_with_logits(top(torch.cat([x.flatten(1), (x @ x.mT).flatten(1)], 1)), clicks)

    return trainer(nn.ModuleList([tables, top]), loss, dtype=None, optimizer=torch.optim.Adagrad)


def graph_network():
    """Gathers and scatters over the edges of a random graph."""
    from torch_geometric.nn import GATConv, SAGEConv

    model = nn.ModuleList([SAGEConv(128, 192), GATConv(192, 24, heads=4, add_self_loops=False), SAGEConv(96, 40)])
    features, edges = torch.randn(300_000, 128), torch.randint(300_000, (2, 4_000_000))
    labels = torch.randint(40, (300_000,))

    def loss():
        x = features
        for layer in model:
            x = F.dropout(F.elu(layer(x, edges)), 0.2)
        return F.cross_entropy(x, labels)

    return trainer(model, loss, dtype=None, optimizer=torch.optim.Adam)
