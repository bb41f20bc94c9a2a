"""The FP8 pages, byte by byte and as FlashMLA reads them."""

import math

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.common import pages
from tests.support.accuracy import assert_accurate
from tests.support.harness import assert_same_bits

DATA_ROW, SCALE_ROW = 576, 8


def awkward_keys(device):
    keys = torch.randn(6, 512) * torch.tensor([1, 1e3, 1e-3, 1e-7, 0, 1])[:, None]
    keys[5, :448:64] = torch.tensor([448, 450, 446, -896, 7, 3.5, 1e30])  # about powers of two
    return keys.to(device, torch.bfloat16)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_page_holds_data_rows_and_then_scale_rows(device, compiled):
    pool, keys = pages.empty(3, 512, pages.FP8, device), awkward_keys(device)
    rows = [64, 65, 127, 128, 150, 191]
    write = torch.compile(pages.write, fullgraph=True) if compiled else pages.write
    write(pool, torch.tensor(rows, device=device), keys)
    assert pool.shape[1] == math.ceil(64 * (DATA_ROW + SCALE_ROW) / DATA_ROW) * DATA_ROW

    expected = torch.zeros_like(pool, device="cpu")
    for row, key in zip(rows, keys.cpu(), strict=True):
        page, blocks = expected[row // 64], key[:448].double().split(64)
        powers = [math.ceil(math.log2(max(1e-4, x.abs().max()) / 448)) for x in blocks]
        scaled = torch.cat([x / 2.0**power for x, power in zip(blocks, powers, strict=True)])
        data = [scaled.to(pages.FP8).view(torch.uint8), key[448:].view(torch.uint8)]
        page[: 64 * DATA_ROW].view(64, -1)[row % 64] = torch.cat(data)
        page[64 * DATA_ROW :].view(-1, SCALE_ROW)[row % 64, :7] = torch.tensor(powers) + 127
    assert_same_bits(pool.cpu(), expected)


def test_reading_gives_the_keys_back_to_within_e4m3s_rounding(device):
    pool, keys = pages.empty(2, 512, pages.FP8, device), torch.randn(64, 512, device=device)
    pages.write(pool, rows := torch.arange(64, 128, device=device), keys)
    read = pages.read(pool, rows, 512, torch.float32)
    torch.testing.assert_close(read, keys, rtol=2**-4, atol=2**-15)
    assert_same_bits(read[:, 448:], keys[:, 448:].bfloat16().float())


def test_flashmla_reads_the_pages_of_a_cache(fast_gpu):
    flash_mla = pytest.importorskip("sgl_kernel.flash_mla")
    layer = torch.nn.Linear(1, 1, device=fast_gpu, dtype=torch.bfloat16)
    layer.cache_config = c128.nn.AttentionConfig(layer_type="sliding_attention")
    cache = c128.Cache(layer, dtype=pages.FP8)
    q, kv = layer.weight.new_empty(128, 64, 512).normal_(), layer.weight.new_empty(128, 512)
    batch = cache.extend([0], [128])
    c128.compressed_attention(q, kv.normal_(), offsets=batch, cache=cache[layer])

    pool, rows = cache[layer].window, torch.arange(64, 192, device=fast_gpu, dtype=torch.int32)
    theirs, _ = flash_mla.flash_mla_with_kvcache(
        q[None, -1:],
        pool[:, : 64 * (DATA_ROW + SCALE_ROW)].view(pages.FP8).view(len(pool), 64, 1, -1),
        None,
        None,
        512,
        flash_mla.get_mla_metadata()[0],
        softmax_scale=512**-0.5,
        is_fp8_kvcache=True,
        indices=rows[None, None],
    )
    keys = pages.as_stored(pool, kv)
    plain, exact = (
        (q[-1].to(x.dtype) @ x.T * 512**-0.5).softmax(-1) @ x for x in (keys, keys.double())
    )
    assert_accurate({"out": theirs[0, 0]}, {"out": plain}, {"out": exact})
