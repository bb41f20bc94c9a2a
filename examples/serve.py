"""Serves a stream of requests from a patched DeepSeek-V4, with continuous batching."""

import argparse
import random
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from finetune_hf import small_model

import c128_inductor as c128


@dataclass
class Request:
    prompt: list[int]
    count: int  # how many tokens to generate
    reply: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.prompt) + self.count


@torch.no_grad()
def serve(model: Any, requests: list[Request], slots: int, max_tokens: int) -> None:
    """Fill in each request's reply. A request joins the batch as soon as there is room for it."""
    if not all(x.prompt and x.count > 0 and x.size <= max_tokens for x in requests):
        raise ValueError(f"a request needs a prompt and a count, of at most {max_tokens} in all")
    cache = c128.Cache(model, slots, max_tokens)
    waiting, running = deque(requests), dict[int, Request]()
    while waiting or running:
        for slot in set(range(slots)) - running.keys():
            if waiting and sum(x.size for x in [waiting[0], *running.values()]) <= max_tokens:
                running[slot] = waiting.popleft()

        new = [request.reply[-1:] or request.prompt for request in running.values()]
        batch = cache.extend(list(running), [len(tokens) for tokens in new])
        ids = torch.tensor([[token for tokens in new for token in tokens]], device=model.device)
        last = batch.offsets[1:] - 1
        logits = model(ids, past_key_values=cache, offsets=batch, logits_to_keep=last).logits

        for slot, token in zip(list(running), logits[0].argmax(1).tolist(), strict=True):
            running[slot].reply.append(token)
            if len(running[slot].reply) == running[slot].count:
                cache.free([slot])
                del running[slot]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a saved model; by default a small random one")
    parser.add_argument("--requests", type=int, default=32, help="how many random ones to serve")
    parser.add_argument("--slots", type=int, default=8, help="the most that run together")
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.slots) < 1:
        parser.error("--requests and --slots must be at least 1")

    transformers.set_seed(0)
    on_gpu = torch.cuda.is_available()
    if arguments.model is None:
        model = small_model(on_gpu)
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(arguments.model, local_files_only=True)
            if not isinstance(config, transformers.DeepseekV4Config):
                parser.error(f"{arguments.model} must be a DeepSeek-V4, got {config.model_type}")
            load = transformers.DeepseekV4ForCausalLM.from_pretrained
            model = load(arguments.model, local_files_only=True)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load {arguments.model}: {error}")
    model = c128.hf.patch(model.to("cuda", torch.bfloat16) if on_gpu else model).eval()

    tokens = range(model.config.vocab_size)
    requests = [
        Request(random.choices(tokens, k=random.randint(1, 400)), random.randint(1, 64))
        for _ in range(arguments.requests)
    ]
    limits = arguments.slots, 512 * arguments.slots
    serve(model, [Request(requests[0].prompt, 2)], *limits)  # builds the kernels
    start = time.perf_counter()
    serve(model, requests, *limits)
    seconds, count = time.perf_counter() - start, sum(len(x.reply) for x in requests)
    print(f"{len(requests)} requests, {count} new tokens, {count / seconds:.0f} tokens a second")


if __name__ == "__main__":
    main()
