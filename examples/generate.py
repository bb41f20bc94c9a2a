"""Samples from a model that `train.py --save` wrote, for several prompts at once."""

import argparse
import os
import time
from pathlib import Path

import torch
from byte_model import SIZES, ByteModel
from torch import Tensor

import c128_inductor as c128


def sample(logits: Tensor, temperature: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    return (logits.double().log_softmax(1) / temperature).softmax(1).multinomial(1).squeeze(1)


@torch.no_grad()
def generate(
    model: ByteModel,
    cache: c128.Cache,
    prompts: list[bytes],
    count: int,
    temperature: float,
    compiled: bool,
) -> list[bytes]:
    device, slots = model.embedding.weight.device, range(len(prompts))
    lengths = [len(prompt) for prompt in prompts]

    batch = cache.extend(slots, lengths)
    logits = model.logits(torch.tensor(list(b"".join(prompts)), device=device), batch, cache)
    tokens = [sample(logits[batch.offsets[1:] - 1], temperature)]

    # Padded batches all have the same shapes, so one graph serves every step.
    decode = torch.compile(model.logits, fullgraph=True, disable=not compiled)
    while len(tokens) < count:
        batch = cache.extend(slots, [1] * len(prompts), pad_to=len(prompts))
        tokens.append(sample(decode(tokens[-1], batch, cache), temperature))
    return [bytes(row) for row in torch.stack(tokens, dim=1).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the file that train.py --save wrote")
    parser.add_argument("prompts", nargs="*", default=["import ", "def ", "class "])
    parser.add_argument("--bytes", type=int, default=200, help="how many to add to each prompt")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--compile", action="store_true", help="compile the decode step")
    arguments = parser.parse_args()
    prompts = [os.fsencode(prompt) for prompt in arguments.prompts]
    if not all(prompts) or arguments.bytes < 1 or not arguments.temperature >= 0:
        parser.error(
            "each prompt and --bytes must be at least a byte, and --temperature at least 0"
        )
    try:
        saved = torch.load(arguments.model, weights_only=True)
        size = SIZES[saved["size"]]
        model = ByteModel(size.attention, size.layers)
        model.load_state_dict(saved["weights"])
    except OSError as error:
        parser.error(f"cannot read {arguments.model}: {error.strerror}")
    except Exception:  # unpickling fails in many ways
        parser.error(f"{arguments.model} is not a model that train.py --save wrote")
    if torch.cuda.is_available():
        model.to("cuda", torch.bfloat16)
    try:
        cache = c128.Cache(model, len(prompts), sum(len(x) + arguments.bytes for x in prompts))
    except (ValueError, RuntimeError) as error:  # too many tokens to number, or to fit in memory
        parser.error(f"--bytes {arguments.bytes} is more than a cache can hold: {error}")

    start = time.perf_counter()
    samples = generate(
        model, cache, prompts, arguments.bytes, arguments.temperature, arguments.compile
    )
    seconds = time.perf_counter() - start
    for number, (prompt, text) in enumerate(zip(prompts, samples, strict=True)):
        print(f"--- {number}\n{(prompt + text).decode(errors='replace')}")
    print(f"--- {len(prompts) * arguments.bytes} bytes in {seconds:.1f} s")


if __name__ == "__main__":
    main()
