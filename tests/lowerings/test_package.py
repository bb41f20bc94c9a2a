"""`c128.package`, on this machine's devices. `test_package_launches.py` needs no GPU."""

import subprocess
from functools import partial

import pytest
import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.export import Dim

import c128_inductor as c128
from c128_inductor.kernels.indexer.topk import triton as triton_topk
from tests.support import hf_models, hf_ordinary
from tests.support.accuracy import assert_accurate
from tests.support.harness import ROOT, assert_same_bits, offsets_of, small_layer
from tests.support.packages import (
    UNSEEN,
    Function,
    assert_as_good_as_eager,
    batch_of,
    export,
    kernels_in,
    run_alone,
)
from tests.support.serving import HEAVY, SLIDING, SPARSE, Decoder
from tests.support.targets import Target

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")

KERNELS = {
    ("cuda", SLIDING): {"plan", "compressed_hopper"},
    ("cuda", HEAVY): {"plan", "compressed_hopper", "compress"},
    ("cuda", SPARSE): {"plan", "compressed_hopper", "compress", "topk_hopper"},
    ("triton", SLIDING): {"plan", "attend"},
    ("triton", HEAVY): {"plan", "attend", "forward"},
    ("triton", SPARSE): {"plan", "attend", "forward", "rank", "select"},
}


@pytest.fixture
def packaged(target):
    """The targets that a package can hold."""
    if target == Target("cuda", "torch"):
        pytest.skip("a package for a GPU holds kernels")
    return target


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False, return_dict=False)[0]


@slow
@pytest.mark.parametrize("kind", [SLIDING, HEAVY, SPARSE])
def test_a_layer_runs_on_other_batches_without_the_library(packaged, kind, tmp_path):
    # Every entry is selected, since rounding could change a choice. The next test has choices.
    layer = small_layer(packaged, layer_type=kind, index_topk=192)
    path = c128.package(export(layer, packaged), tmp_path / "layer.pt2")
    assert path == str(tmp_path / "layer.pt2")
    assert kernels_in(path) == KERNELS.get((packaged.backend, kind), set())
    batches = [batch_of(lengths, packaged) for lengths in [*UNSEEN, [0, 0]]]
    assert_as_good_as_eager(run_alone(path, batches), layer, batches)


@slow
def test_the_selection_is_eagers_in_one_pass_or_many(packaged, tmp_path, monkeypatch):
    def inputs(lengths):
        rows = sum(lengths)
        shapes = (rows, 16, 64), (rows // 4 + 2, 64), (rows, 16)
        tensors = [torch.randint(-3, 4, x).to(packaged.device, packaged.dtype) for x in shapes]
        return *tensors, offsets_of(lengths, packaged.device)

    def select(q, keys, weights, offsets):
        return c128.index_topk(q, keys, weights, 8, ratio=4, offsets=offsets)

    monkeypatch.setattr(triton_topk, "SCRATCH_RANKS", 50_000)
    shapes = (({0: Dim.DYNAMIC},) * 4,)
    program = torch.export.export(Function(select), inputs([130, 5, 265]), dynamic_shapes=shapes)
    batches = [inputs(lengths) for lengths in UNSEEN]
    results = run_alone(c128.package(program, tmp_path / "select.pt2"), batches)
    assert_same_bits(results, [select(*batch) for batch in batches])


@slow
def test_jagged_attention_keeps_its_mods_and_the_tensors_that_they_read(device, tmp_path):
    dtype = Target(device, "").dtype

    def inputs(lengths):
        qkv = torch.randn(sum(lengths), 3, 4, 64, device=device, dtype=dtype)
        prefixes = torch.randint(9, (len(lengths),), device=device)
        return qkv, torch.rand(4, device=device), prefixes, offsets_of(lengths, device)

    def attend(qkv, slopes, prefixes, offsets):
        return c128.jagged_attention(
            *qkv.unbind(1),
            offsets=offsets,
            score_mod=lambda score, b, h, i, j: score - slopes[h] * (i - j).abs(),
            mask_mod=lambda b, h, i, j: (j <= i) | (j < prefixes[b]),
        )

    shapes = (({0: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    program = torch.export.export(Function(attend), inputs([130, 5, 265]), dynamic_shapes=shapes)
    path = c128.package(program, tmp_path / "jagged.pt2")
    assert ("attend" in kernels_in(path)) == (device == "cuda")
    batches = [inputs(lengths) for lengths in UNSEEN]
    with c128.use_backend("torch"):
        plain = [attend(*batch) for batch in batches]
        exact = [attend(qkv.double(), *others) for qkv, *others in batches]
    assert_accurate(*({"out": torch.cat(x)} for x in (run_alone(path, batches), plain, exact)))


@slow
@pytest.mark.parametrize("name", ["deepseek_v4", "gemma2"])
def test_a_patched_model_serves_other_padded_batches(device, name, tmp_path):
    if name == "deepseek_v4":
        model = hf_models.patched(hf_models.tiny_model(device, [SPARSE], index_topk=64))
    else:
        model = hf_ordinary.eager_and_ours(name)[1].to(device)

    def inputs(lengths, side):
        return tuple(hf_models.padded(hf_models.documents(lengths, device), side).values())

    model, shapes = Logits(model), [(Dim.AUTO, Dim.AUTO)] * 2
    program = torch.export.export(model, inputs([13, 1, 22, 5], "right"), dynamic_shapes=shapes)
    path = c128.package(program, tmp_path / "model.pt2")
    assert ("attend" in kernels_in(path)) == (device == "cuda")
    batches = [inputs([3, 150, 8], "left"), inputs([7, 2], "right")]
    with torch.no_grad():
        for result, (ids, mask) in zip(run_alone(path, batches), batches, strict=True):
            hf_models.assert_close(result[mask == 1], model(ids, mask)[mask == 1])


@slow
def test_a_decode_step_updates_the_buffers_of_a_cache(packaged, tmp_path):
    layer = small_layer(packaged, layer_type=SPARSE, index_topk=64)
    decoder, x = Decoder(layer, c128.Cache(layer, 2, 1024)), batch_of([150], packaged)[0]
    cache = decoder.cache
    program = torch.export.export(decoder, (x[:4], cache.extend([], [], pad_to=4)))
    model = aoti_load_package(c128.package(program, tmp_path / "step.pt2"))
    buffers = {name: x for name, x in decoder.named_buffers() if name in model.get_constant_fqns()}
    model.load_constants(buffers, check_full_update=False, user_managed=True)
    with torch.no_grad():
        results = [decoder(x[:110], cache.extend([0], [110]))]
    results += [model(rows, cache.extend([0], [4], pad_to=4)) for rows in x[110:].split(4)]
    assert_as_good_as_eager(results, layer, [(x, offsets_of([150], x.device))])


@slow
@pytest.mark.parametrize("needs_library", [False, True])
def test_a_size_that_is_read_from_the_device_is_packaged(device, needs_library, tmp_path):
    chunks, path = partial(c128.prepare_chunk_indices, chunk_size=128), str(tmp_path / "chunks.pt2")
    example, shapes = (offsets_of([130, 5, 265], device),), (({0: Dim.DYNAMIC},),)
    program = torch.export.export(Function(chunks), example, dynamic_shapes=shapes)
    batches = [(offsets_of(lengths, device),) for lengths in UNSEEN]
    if needs_library:
        model = aoti_load_package(aoti_compile_and_package(program, package_path=path))
        results = [model(*batch) for batch in batches]
    else:
        results = run_alone(c128.package(program, path), batches)
    assert_same_bits(results, [chunks(*batch) for batch in batches])


@slow
def test_inputs_unlike_the_example_are_refused(device, tmp_path, monkeypatch):
    def attend(x, offsets):
        return c128.jagged_attention(x, x, x, offsets=offsets)

    monkeypatch.delenv("AOTI_RUNTIME_CHECK_INPUTS", raising=False)
    x = torch.randn(40, 2, 64, device=device, dtype=Target(device, "").dtype)
    offsets, shapes = offsets_of([13, 27], device).int(), (({0: Dim.DYNAMIC},) * 2,)
    program = torch.export.export(Function(attend), (x, offsets), dynamic_shapes=shapes)
    model = aoti_load_package(c128.package(program, tmp_path / "attend.pt2"))
    for inputs in [
        (x, offsets.long()),  # whose bytes are valid offsets in int32 too: 0, 0, 13
        (x.double(), offsets),
        (x.repeat(1, 2, 1), offsets),
        (x.repeat(1, 2, 1)[:, :2], offsets),
        (x, offsets.repeat_interleave(2)[::2]),
    ]:
        with pytest.raises(RuntimeError, match=r"unmatched|API call failed"):
            model(*inputs)
    torch.testing.assert_close(model(x[:1], offsets_of([1], device).int()), x[:1])


@slow
def test_another_librarys_python_op_is_named_in_a_warning(tmp_path):
    @torch.library.custom_op("other::twice", mutates_args=[])
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    program = torch.export.export(Function(twice), (torch.ones(3),))
    with pytest.warns(UserWarning, match="the package calls other::twice"):
        c128.package(program, tmp_path / "twice.pt2")


@slow
def test_the_cpp_example_runs_a_package_through_libtorch(device, tmp_path):
    target = Target(device, "")
    layer, batch = small_layer(target), batch_of([60, 0, 167], target)
    path = c128.package(export(layer, target), tmp_path / "layer.pt2")
    source, folder = ROOT / "examples" / "libtorch", tmp_path / "build"
    torch_folder = torch.__path__[0]
    subprocess.run(["make", "-C", source, f"TORCH={torch_folder}", f"OUT={folder}"], check=True)
    torch.save(batch, tmp_path / "in.pt")
    subprocess.run([folder / "run", path, tmp_path / "in.pt", tmp_path / "out.pt"], check=True)
    assert_as_good_as_eager([*torch.load(tmp_path / "out.pt")], layer, [batch])


def test_wrong_arguments_are_named(tmp_path):
    program = torch.export.export(torch.nn.ReLU(), (torch.zeros(2),))
    with pytest.raises(TypeError, match=r"program must come from torch.export.export, got ReLU"):
        c128.package(torch.nn.ReLU(), tmp_path / "a.pt2")
    with pytest.raises(TypeError, match="path must be a string or a path, got NoneType"):
        c128.package(program, None)
    for path in tmp_path / "a.zip", tmp_path / "missing" / "a.pt2":
        with pytest.raises(ValueError, match=r"path must name a .pt2 file in a folder that exists"):
            c128.package(program, path)
    program.example_inputs = None
    with pytest.raises(ValueError, match="program must have its example_inputs"):
        c128.package(program, tmp_path / "a.pt2")
