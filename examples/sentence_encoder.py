"""Fine-tunes MiniLM on packed text, in one graph, to match the two halves of a paragraph."""

import argparse
import itertools
import random
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from documents import add_paths, make_folder, read_documents
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import c128_inductor as c128

PAIRS = 16  # in a batch, where each is the others' negative example
FEWEST_WORDS, MOST_WORDS, MOST_TOKENS = 12, 40, 64
TEMPERATURE = 0.05

Pair = tuple[str, str]


class Matcher(nn.Module):
    """Scores each first half against each second half. The halves alternate in the batch."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        positions = c128.positions(offsets, ids.shape[0]).long()
        outputs = self.encoder(ids[None], position_ids=positions[None], cu_seq_lens_q=offsets)
        pooled = c128.sequence_reduce(outputs.last_hidden_state[0], "mean", offsets=offsets)
        first, second = F.normalize(pooled.float(), dim=1).unflatten(0, (PAIRS, 2)).unbind(1)
        return first @ second.T / TEMPERATURE


def halves_of(documents: list[bytes]) -> list[Pair]:
    """The distinct paragraphs that are long enough, each cut in two."""
    texts = (document.decode(errors="replace") for document in documents)
    paragraphs = (x.split()[:MOST_WORDS] for text in texts for x in re.split(r"\n\s*\n", text))
    long = (words for words in paragraphs if len(words) >= FEWEST_WORDS)
    return sorted({(" ".join(x[: len(x) // 2]), " ".join(x[len(x) // 2 :])) for x in long})


def pack(pairs: list[Pair], tokenizer: Any, device: str) -> tuple[Tensor, Tensor]:
    halves = [half for pair in pairs for half in pair]
    texts = tokenizer(halves, truncation=True, max_length=MOST_TOKENS).input_ids
    ids = torch.tensor([token for text in texts for token in text], device=device)
    offsets = torch.tensor([0, *itertools.accumulate(map(len, texts))], device=device)
    c128.mark_ragged(ids, offsets)
    return ids, offsets


def train(encoder: Any, tokenizer: Any, pairs: list[Pair], steps: int, device: str) -> None:
    model = Matcher(c128.hf.patch(encoder)).to(device)  # the one line that opts in
    held_out = min(8, len(pairs) // (2 * PAIRS)) * PAIRS
    tests = [pack(pairs[i : i + PAIRS], tokenizer, device) for i in range(0, held_out, PAIRS)]
    answers = torch.arange(PAIRS, device=device)

    @torch.no_grad()
    def test_loss() -> float:
        model.eval()
        return sum(F.cross_entropy(model(*batch), answers).item() for batch in tests) / len(tests)

    before = test_loss()
    compiled = torch.compile(model.train(), fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in range(steps):
        batch = pack(random.sample(pairs[held_out:], PAIRS), tokenizer, device)
        with (
            torch.compiler.set_stance("fail_on_recompile" if step else "default"),
            torch.autocast(device, torch.bfloat16, enabled=device == "cuda"),
        ):
            loss = F.cross_entropy(compiled(*batch), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss      {before:.3f} -> {test_loss():.3f} on {held_out} held-out paragraphs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", type=Path, help="a folder for `save_pretrained`")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    pairs = halves_of(read_documents(parser, arguments.paths))
    if len(pairs) < 2 * PAIRS:
        parser.error(f"need {2 * PAIRS} paragraphs of {FEWEST_WORDS} words, found {len(pairs)}")
    if arguments.save:
        make_folder(parser, arguments.save)
    try:
        encoder = AutoModel.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {arguments.model}: {error}")
    if encoder.config.model_type != "bert":  # RoBERTa, for one, counts its positions from 2
        parser.error(f"{arguments.model} must be a BERT, and is a {encoder.config.model_type}")

    random.seed(0)
    torch.manual_seed(0)
    random.shuffle(pairs)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train(encoder, tokenizer, pairs, arguments.steps, device)
    if arguments.save:
        encoder.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
