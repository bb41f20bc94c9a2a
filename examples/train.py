"""Trains a small byte-level language model on ragged documents, in one compiled graph."""

import argparse
import contextlib
import logging
import os
import random
import sys
import time
import warnings
from pathlib import Path

import torch
from byte_model import SIZES, ByteModel, Size
from documents import add_paths, draw_stretches, read_documents
from layout import Layout, add_flags
from torch import Tensor, nn
from torch._dynamo.utils import counters

import c128_inductor as c128


def draw_batch(documents: list[bytes], size: Size, device: torch.device) -> Tensor:
    pairs = [
        torch.frombuffer(bytearray(stretch), dtype=torch.uint8).unfold(0, 2, 1)
        for stretch in draw_stretches(documents, size.documents, size.longest)
    ]
    offsets = torch.tensor([0, *map(len, pairs)]).cumsum(0)
    values = torch.cat(pairs).long()
    return torch.nested.nested_tensor_from_jagged(values.to(device), offsets.to(device))


def show_progress(step: int, steps: int, loss: float) -> None:
    bar = "#" * (30 * step // steps)
    end = "\n" if step == steps else ""
    print(f"\r[{bar:<30}] {step}/{steps}  loss {loss:.3f}", end=end, file=sys.stderr, flush=True)


def parameter_groups(model: nn.Module) -> list[dict[str, list[nn.Parameter]]]:
    """With split heads, attention's are on a mesh of their own, and one call takes one mesh."""
    named = list(model.named_parameters())
    return [
        {"params": [x for name, x in named if ("attention" in name) == is_attention]}
        for is_attention in (True, False)
    ]


def train(model: ByteModel, documents: list[bytes], size: Size, steps: int, layout: Layout) -> None:
    device = layout.device
    # A ragged size is dynamic from the start. Sharding's hooks stay outside `forward`.
    # On a GPU, Inductor would compile a norm's backward again when the token count passes a size.
    options = {"triton.mix_order_reduction_non_strict_mode": True}
    model.forward = torch.compile(model.forward, fullgraph=True, options=options)
    mixed_precision = torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
    loss_of = mixed_precision(model)
    optimizer = torch.optim.AdamW(parameter_groups(model), size.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
    )

    spare = len(documents) // 10
    held_out, training = documents[:spare] or documents, documents[spare:]
    tests = [draw_batch(held_out, size, device) for _ in range(8)]

    def test_loss() -> float:
        return sum(layout.mean(loss_of(text)) for text in tests) / len(tests)

    print(f"Compiling for {device}, with {len(documents)} documents...", flush=True)
    loss_of(tests[0]).backward()
    before, tokens, start = test_loss(), 0, time.perf_counter()
    random.seed(1 + layout.data_rank)
    for step in range(1, steps + 1):
        text = draw_batch(training, size, device)
        optimizer.zero_grad()
        loss = loss_of(text)
        loss.backward()
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        schedule.step()
        tokens += len(text.values())
        if step % 10 == 0 or step == steps:
            mean = layout.mean(loss)
            if layout.is_first:
                show_progress(step, steps, mean)
    tokens = layout.mean(torch.tensor(tokens, device=device)) * layout.sizes["data"]
    seconds = time.perf_counter() - start

    judged_on = "held-out" if spare else "training"
    print(f"loss      {before:.3f} -> {test_loss():.3f} nats a byte, on {judged_on} documents")
    print(f"speed     {tokens / seconds:,.0f} tokens a second")
    print(f"graphs    {counters['stats']['unique_graphs']}")
    with mixed_precision:
        backends = {call.op: call.backend for call in c128.explain(model, tests[0]).calls}
    print(f"backend   {', '.join(f'{op}: {backend}' for op, backend in backends.items())}")


def save(model: ByteModel, file: Path, layout: Layout) -> None:
    """Whole weights, whatever the layout, beside the name of the model's size."""
    weights = {
        name: getattr(x, "full_tensor", x.clone)().cpu() for name, x in model.state_dict().items()
    }
    if layout.is_first:
        torch.save({"size": layout.device.type, "weights": weights}, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--steps", type=int, help="default: what suits the device")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=SIZES, default=default_device)
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the model, for generate.py")
    add_flags(parser)
    arguments = parser.parse_args()

    size = SIZES[arguments.device]
    steps = size.steps if arguments.steps is None else arguments.steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, got {steps}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    if arguments.save and (
        arguments.save.is_dir() or not os.access(arguments.save.parent, os.W_OK)
    ):
        parser.error(f"cannot write {arguments.save}")
    documents = read_documents(parser, arguments.paths)

    # torch 2.14 cannot cache a graph that takes a NestedTensor, and says so at length.
    logging.getLogger("torch._inductor.codecache").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "NestedTensor does not implement _stable_hash")

    random.seed(0)
    torch.manual_seed(0)
    random.shuffle(documents)
    try:
        layout = Layout(arguments.device, arguments.context, arguments.heads)
        model = ByteModel(size.attention, size.layers).to(layout.device)
        layout.spread(model)
    except ValueError as error:
        parser.error(str(error))
    with contextlib.redirect_stdout(sys.stdout if layout.is_first else None):
        train(model, documents, size, steps, layout)
    if arguments.save:
        save(model, arguments.save, layout)
    layout.close()


if __name__ == "__main__":
    main()
