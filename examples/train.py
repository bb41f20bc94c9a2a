"""Trains a small byte-level language model on ragged documents, in one compiled graph."""

import argparse
import logging
import random
import sys
import sysconfig
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.utils import counters

import c128_inductor as c128


@dataclass(frozen=True)
class Size:
    attention: c128.nn.AttentionConfig
    layers: int
    documents: int  # in a batch
    longest: int  # bytes of a document that a batch takes at most
    steps: int
    learning_rate: float


SIZES = {
    "cpu": Size(
        c128.nn.AttentionConfig(
            hidden_size=64,
            num_attention_heads=4,
            head_dim=32,
            partial_rotary_factor=0.5,
            q_lora_rank=32,
            o_groups=2,
            o_lora_rank=32,
            sliding_window=32,
            compress_rates={"heavily_compressed_attention": 32},
        ),
        layers=1,
        documents=8,
        longest=512,
        steps=250,
        learning_rate=1e-2,
    ),
    "cuda": Size(
        c128.nn.AttentionConfig(
            hidden_size=512,
            num_attention_heads=16,
            head_dim=128,
            partial_rotary_factor=0.5,
            q_lora_rank=256,
            o_groups=4,
            o_lora_rank=128,
        ),
        layers=2,
        documents=16,
        longest=4096,
        steps=500,
        learning_rate=2e-3,
    ),
}


class Block(nn.Module):
    def __init__(self, config: c128.nn.AttentionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.RMSNorm(width)
        self.attention = c128.nn.CompressedAttention(config)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, batch: c128.Batch) -> Tensor:
        x = x + self.attention(self.norm(x), batch)
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self, config: c128.nn.AttentionConfig, layers: int) -> None:
        super().__init__()
        self.ratios = list(config.compress_rates.values())
        self.embedding = nn.Embedding(256, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(layers))
        self.head = nn.Sequential(
            nn.RMSNorm(config.hidden_size), nn.Linear(config.hidden_size, 256)
        )

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss on a jagged batch `[B, j, 2]` of bytes, each beside the next one."""
        inputs, targets = text.values().unbind(1)
        batch = c128.Batch(text.offsets(), inputs.shape[0], ratios=self.ratios)  # for all layers
        x = self.embedding(inputs)
        for block in self.blocks:
            x = block(x, batch)
        return F.cross_entropy(self.head(x).float(), targets)


def read_documents(paths: list[Path]) -> list[bytes]:
    """Every file in `paths`, or the standard library's modules. A document needs two bytes."""
    files = [] if paths else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in paths:
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return [document for document in map(Path.read_bytes, files) if len(document) >= 2]


def draw_batch(documents: list[bytes], size: Size, device: torch.device) -> Tensor:
    """Stretches of random lengths from random documents."""
    stretches = []
    for document in random.choices(documents, k=size.documents):
        length = min(random.randint(2, size.longest), len(document))
        start = random.randint(0, len(document) - length)
        stretch = torch.frombuffer(bytearray(document[start : start + length]), dtype=torch.uint8)
        stretches.append(stretch.unfold(0, 2, 1))
    offsets = torch.tensor([0, *map(len, stretches)]).cumsum(0)
    values = torch.cat(stretches).long()
    return torch.nested.nested_tensor_from_jagged(values.to(device), offsets.to(device))


def show_progress(step: int, steps: int, loss: float) -> None:
    bar = "#" * (30 * step // steps)
    end = "\n" if step == steps else ""
    print(f"\r[{bar:<30}] {step}/{steps}  loss {loss:.3f}", end=end, file=sys.stderr, flush=True)


def train(documents: list[bytes], size: Size, steps: int, device: torch.device) -> None:
    model = ByteModel(size.attention, size.layers).to(device)
    compiled = torch.compile(model, fullgraph=True)  # a ragged size is dynamic from the start
    mixed_precision = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
    loss_of = mixed_precision(compiled)
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
    )

    spare = len(documents) // 10
    held_out, training = documents[:spare] or documents, documents[spare:]
    tests = [draw_batch(held_out, size, device) for _ in range(8)]

    def test_loss() -> float:
        return sum(loss_of(text).item() for text in tests) / len(tests)

    print(f"Compiling for {device}, with {len(documents)} documents...", flush=True)
    loss_of(tests[0]).backward()
    before, tokens, start = test_loss(), 0, time.perf_counter()
    for step in range(1, steps + 1):
        text = draw_batch(training, size, device)
        optimizer.zero_grad()
        loss = loss_of(text)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        tokens += len(text.values())
        if step % 10 == 0 or step == steps:
            show_progress(step, steps, loss.item())
    seconds = time.perf_counter() - start

    judged_on = "held-out" if spare else "training"
    print(f"loss      {before:.3f} -> {test_loss():.3f} nats a byte, on {judged_on} documents")
    print(f"speed     {tokens / seconds:,.0f} tokens a second")
    print(f"graphs    {counters['stats']['unique_graphs']}")
    with mixed_precision:
        backends = {call.op: call.backend for call in c128.explain(model, tests[0]).calls}
    print(f"backend   {', '.join(f'{op}: {backend}' for op, backend in backends.items())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        help="files or folders, read as bytes (default: the Python standard library)",
    )
    parser.add_argument("--steps", type=int, help="default: what suits the device")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=SIZES, default=default_device)
    arguments = parser.parse_args()

    size = SIZES[arguments.device]
    steps = size.steps if arguments.steps is None else arguments.steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    try:
        documents = read_documents(arguments.paths)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if not documents:
        parser.error("found no file of two bytes or more to train on")

    # torch 2.14 cannot cache a graph that takes a NestedTensor, and says so at length.
    logging.getLogger("torch._inductor.codecache").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "NestedTensor does not implement _stable_hash")

    random.seed(0)
    torch.manual_seed(0)
    random.shuffle(documents)
    train(documents, size, steps, torch.device(arguments.device))


if __name__ == "__main__":
    main()
