"""Inference with several sorts of model. Weights and data are random. Each function returns the step."""

import torch
import torch.nn.functional as F
import transformers as hf


def translation():
    """Beam search with a small model, whose kernels take microseconds while the GPU waits for the host."""
    config = hf.T5Config(d_model=1024, d_ff=4096, num_layers=4, num_heads=16, decoder_start_token_id=0)
    model, tokens = hf.T5ForConditionalGeneration(config).bfloat16().eval(), torch.randint(32000, (24, 96))
    return lambda: model.generate(tokens, max_new_tokens=12, min_new_tokens=12, num_beams=4)


def decoding():
    """Single steps of a wide model with a cache, at three batch sizes, and sampling."""
    config = hf.Phi3Config(hidden_size=5120, intermediate_size=13824, num_hidden_layers=4, num_attention_heads=40)
    model = hf.Phi3ForCausalLM(config).bfloat16().eval().requires_grad_(False)
    prompts = [torch.randint(32000, (batch, 200)) for batch in (1, 16, 128)]
    caches = [model(prompt, logits_to_keep=1).past_key_values for prompt in prompts]

    def step():
        for prompt, cache in zip(prompts, caches, strict=True):
            logits = model(prompt[:, -1:], past_key_values=cache).logits[:, 0].float()
            cache.crop(-1)
            chances = logits.sort(descending=True).values.softmax(-1)
            torch.multinomial(chances.masked_fill(chances.cumsum(-1) - chances > 0.95, 0), 1)

    return step


def speech():
    """Convolutions in one dimension and a transformer, in half precision."""
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=6)).half().eval().requires_grad_(False)
    sound = torch.randn(32, 240_000, dtype=torch.float16)
    return lambda: model(sound)


def quantised():
    """Feed-forward layers in FP8 and INT8, and a mixture of experts that loops over its experts."""
    x, scale = torch.randn(8192, 4096, dtype=torch.bfloat16), torch.ones(())
    weights = torch.randn(8, 4096, 4096, dtype=torch.bfloat16)
    eight_bit, whole = weights[0].to(torch.float8_e4m3fn), torch.randint(-100, 100, (4096, 4096), dtype=torch.int8)

    def step():
        for _ in range(4):
            y = F.rms_norm(x, (4096,)).to(torch.float8_e4m3fn)
            y = F.silu(torch._scaled_mm(y, eight_bit.T, scale, scale, out_dtype=torch.bfloat16))
        torch._int_mm((y / y.abs().amax(-1, keepdim=True) * 127).round().to(torch.int8), whole.T)
        chosen, mixed = (x @ weights[0, :, :8]).topk(2).indices.flatten().argsort() // 2, torch.zeros_like(x)
        for weight, rows in zip(weights, chosen.chunk(8), strict=True):
            mixed.index_add_(0, rows, F.gelu(x[rows] @ weight))

    return step
