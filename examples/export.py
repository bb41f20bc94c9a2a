"""Exports a model of two layers three ways, and checks each result on lengths it has not seen."""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_load_package
from torch.export import Dim

import c128_inductor as c128

HIDDEN = 64


class Model(nn.Module):
    """Takes values and offsets, since PyTorch cannot export a NestedTensor input."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"num_attention_heads": 8, "head_dim": 128, "q_lora_rank": 32, "o_lora_rank": 16}
        self.layers = nn.ModuleList(
            c128.nn.CompressedAttention(
                c128.nn.AttentionConfig(layer_type=kind, hidden_size=HIDDEN, **sizes)
            )
            for kind in ("sliding_attention", "heavily_compressed_attention")
        )

    def forward(self, values: Tensor, offsets: Tensor) -> Tensor:
        batch = c128.Batch(offsets, values.shape[0])
        for layer in self.layers:
            values = values + layer(values, batch)
        return values


def random_batch(lengths: list[int], device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values = torch.randn(sum(lengths), HIDDEN, device=device, dtype=dtype)
    return values, torch.tensor([0, *itertools.accumulate(lengths)], device=device)


@torch.no_grad()
def main(folder: Path, device: str) -> None:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = Model().to(device, dtype)
    shapes = {"values": {0: Dim("tokens")}, "offsets": {0: Dim("bounds")}}
    example = random_batch([130, 5, 265], device, dtype)
    program = torch.export.export(model, example, dynamic_shapes=shapes)

    torch.export.save(program, folder / "program.pt2")
    torch.export.save(program.run_decompositions(c128.decompositions()), folder / "aten.pt2")
    c128.package(program, folder / "package.pt2")

    loaded = {
        "program.pt2": torch.export.load(folder / "program.pt2").module(),
        "aten.pt2": torch.export.load(folder / "aten.pt2").module(),  # needs no c128_inductor
        "package.pt2": aoti_load_package(str(folder / "package.pt2")),  # nor does this
    }
    batches = [random_batch(lengths, device, dtype) for lengths in ([1], [60, 7], [700, 3, 0, 90])]
    expected = torch.cat([model(*batch) for batch in batches])
    for name, function in loaded.items():
        results = torch.cat([function(*batch) for batch in batches])
        error = (results - expected).norm() / expected.norm()
        print(f"{name:12} differs from eager by {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="where to keep the three files")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    arguments = parser.parse_args()
    if arguments.folder is not None and not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.folder or Path(scratch), arguments.device)
