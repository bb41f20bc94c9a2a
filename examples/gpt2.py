"""Runs GPT-2's real weights on a jagged batch of sentences, and compares with each one alone."""

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import c128_inductor as c128

SENTENCES = [
    "Thank you very",
    "The Eiffel Tower stands in the middle of",
    "Monday, Tuesday, Wednesday,",
    "After three days of rain the river rose over its banks, and the people who lived in the "
    "lower part of the town had to leave their",
]


class JaggedGPT2(nn.Module):
    """GPT-2 in plain PyTorch for NestedTensors, on the weights of transformers' model."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gpt2, self.head = original.transformer, original.lm_head

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.gpt2.wte(tokens) + self.gpt2.wpe(positions)
        for block in self.gpt2.h:
            x = x + self.attend(block.attn, block.ln_1(x))
            hidden = F.gelu(project(block.mlp.c_fc, block.ln_2(x)), approximate="tanh")
            x = x + project(block.mlp.c_proj, hidden)
        return self.head(self.gpt2.ln_f(x))

    def attend(self, attention: Any, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (attention.num_heads, attention.head_dim)).transpose(1, 2)
            for part in project(attention.c_attn, x).chunk(3, dim=-1)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return project(attention.c_proj, y.transpose(1, 2).flatten(-2))


def project(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight.T, layer.bias)


@torch.no_grad()
def main(original: Any, tokenizer: Any) -> None:
    sentences = [torch.tensor(x, device=original.device) for x in tokenizer(SENTENCES).input_ids]
    tokens = torch.nested.nested_tensor(sentences, layout=torch.jagged)
    positions = c128.positions(tokens)

    model = c128.route_sdpa(JaggedGPT2(original))  # the one line that opts in
    print(c128.explain(model, tokens, positions), end="\n\n")
    logits = torch.compile(model, fullgraph=True)(tokens, positions)
    for sentence, rows in zip(SENTENCES, logits.unbind(), strict=True):
        print(f"{sentence} [{tokenizer.decode(rows[-1].argmax()).strip()}]")

    def one_by_one(model: Any) -> Tensor:
        return torch.cat([model(sentence[None]).logits[0] for sentence in sentences])

    exact = one_by_one(copy.deepcopy(original).double())
    print()
    for name, result in ("the jagged batch", logits.values()), ("each alone", one_by_one(original)):
        print(f"{name:17} differs from fp64 by {(result - exact).norm() / exact.norm():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or folder")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    arguments = parser.parse_args()
    try:
        original = AutoModelForCausalLM.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except OSError as error:
        parser.error(f"cannot load {arguments.model}: {error}")
    if original.config.model_type != "gpt2":
        parser.error(f"{arguments.model} must be a GPT-2, and is a {original.config.model_type}")
    main(original.to(arguments.device), tokenizer)
