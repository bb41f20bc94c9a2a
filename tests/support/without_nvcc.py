"""A program that runs the Hopper kernels as if the machine had no nvcc, and prints their errors.

Its cache must have been built for `CONFIGS`.
"""

import os
import sys

import torch

import c128_inductor as c128
from c128_inductor._config import SPARSE
from c128_inductor.kernels.runtime import toolkit

CONFIGS = [
    {"model_type": "deepseek_v4", "num_hidden_layers": 1, "layer_types": [SPARSE]},
    {"model_type": "llama", "head_dim": 64},
]


def refuse_nvcc(event, arguments):
    if event == "subprocess.Popen" and os.path.basename(arguments[0]) == "nvcc":
        raise FileNotFoundError(arguments[0])


def results(layer, x, heads, cuda, tilelang):
    offsets = torch.tensor([0, 100, len(x)], device=x.device)
    with c128.use_backend(cuda):
        y, loss = layer(x, offsets, return_indexer_loss=True)
        found = [y, loss, *torch.autograd.grad(y.square().sum() + loss.sum(), x)]
        with torch.no_grad():
            cache = c128.Cache(layer, 1, len(x))
            for part in x.split(len(x) - 1):
                found.append(layer(part, cache.extend([0], [len(part)]), cache=cache))
    with c128.use_backend(tilelang):
        out = c128.jagged_attention(*heads, offsets=offsets, causal=True)
        return [*found, out, *torch.autograd.grad(out.square().sum(), heads)]


def main(device, *backends):
    toolkit.find_nvcc = lambda: None
    sys.addaudithook(refuse_nvcc)
    torch.manual_seed(0)
    config = c128.nn.AttentionConfig(layer_type=SPARSE, hidden_size=64, o_lora_rank=16)
    layer = c128.nn.CompressedAttention(config).to(device, torch.bfloat16)
    x, heads = (
        torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in [(300, 64), (3, 300, 4, 64)]
    )
    ours, expected = (results(layer, x, heads, *names) for names in (backends, ["torch"] * 2))
    for a, b in zip(ours, expected, strict=True):
        print(((a.float() - b).norm() / b.float().norm()).item())


if __name__ == "__main__":
    main(*sys.argv[1:])
