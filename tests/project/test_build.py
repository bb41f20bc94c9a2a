"""`python -m c128_inductor build`."""

import json
import re

import pytest
import torch

from c128_inductor import _build
from c128_inductor.kernels.runtime.library import HOPPER
from tests.support import without_nvcc
from tests.support.builds import needs_nvcc
from tests.support.harness import python

transformers = pytest.importorskip("transformers")

LLAMA = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9}


def libraries_for(folder, fields, encoding="utf-8", arch=HOPPER):
    (folder / "config.json").write_text(json.dumps(fields), encoding)
    return _build.libraries_of(_build.work_of(folder), arch)


def test_flashs_config_needs_every_cuda_kernel_and_the_default_covers_it(tmp_path):
    libraries = libraries_for(tmp_path, transformers.DeepseekV4Config().to_dict())
    assert {x.name.removesuffix("_hopper") for x in libraries} == {
        "runtime_probe", "plan", "compress", "compressed", "paged", "decode", "topk", "scores",
        "target",
    }  # fmt: skip
    assert set(libraries) < set(_build.libraries_of(_build.default_work(), HOPPER))


@pytest.mark.parametrize(
    ("fields", "dtype", "widths"),
    [
        (LLAMA, torch.bfloat16, (64, 64)),
        (LLAMA | {"head_dim": 128, "torch_dtype": "float16"}, torch.float16, (128, 128)),
        ({"model_type": "deepseek_v3"}, torch.bfloat16, (192, 128)),
        ({"model_type": "t5"}, torch.bfloat16, (64, 64)),
        ({"model_type": "gemma3"}, torch.bfloat16, (256, 256)),
    ],
)
def test_another_model_needs_ordinary_attention_at_its_head_size(tmp_path, fields, dtype, widths):
    jagged = [x.arguments for x in libraries_for(tmp_path, fields) if "jagged" in x.name]
    assert jagged == [(direction, dtype, widths, None) for direction in ("forward", "backward")]


def test_a_latent_sparse_model_needs_sparse_attention_and_the_indexer(tmp_path):
    names = {x.name for x in libraries_for(tmp_path, {"model_type": "glm_moe_dsa"})}
    assert {"sparse_hopper", "topk_hopper", "scores_hopper", "plan"} <= names
    assert not any(name.startswith("jagged") for name in names)


def test_another_gpu_gets_no_hopper_kernel(tmp_path):
    assert {x.name for x in libraries_for(tmp_path, LLAMA, arch="80")} == {"runtime_probe", "plan"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_on_windows(tmp_path, encoding):
    assert libraries_for(tmp_path, LLAMA, encoding) == libraries_for(tmp_path, LLAMA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ('{"model_type": "llama",}', "line 1 column 2[34]"),
        ("[]", 'no "model_type"'),
        ('{"model_type": "lama"}', "does not know the model_type 'lama'"),
        ('{"model_type": "mamba"}', "has no num_attention_heads"),
        ('{"model_type": "llama", "head_dim": -4}', "head size must be at least 1, got -4"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        _build.work_of(tmp_path / "config.json")


@pytest.mark.slow
@needs_nvcc
def test_the_command_fills_a_cache_that_loads_without_nvcc(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    cache = {"C128_CACHE_DIR": str(tmp_path / "cache")}
    process = python("-m", "c128_inductor", "build", tmp_path, "--arch=9.0", "--jobs=2", **cache)
    assert process.returncode == 0, process.stderr
    assert re.findall(r"^\[(\d)/5\]", process.stdout, re.M) == [*"12345"]

    script = f"""if True:
        import pathlib, tilelang, tvm_ffi
        from c128_inductor import _build
        from c128_inductor.kernels.runtime import toolkit
        toolkit.find_nvcc = lambda: None
        work = _build.work_of(pathlib.Path({str(tmp_path)!r}))
        modules = [tvm_ffi.load_module(x.build()) for x in _build.libraries_of(work, "90a")]
        print(sum(x.implements_function("main") for x in modules))"""
    assert python("-c", script, **cache).stdout.splitlines()[-1] == "2"


@pytest.mark.slow
@needs_nvcc
def test_a_read_only_cache_runs_the_hopper_kernels_without_nvcc(fast_gpu, tmp_path):
    cache = {"C128_CACHE_DIR": str(tmp_path / "cache")}
    for fields in without_nvcc.CONFIGS:
        (tmp_path / "config.json").write_text(json.dumps(fields))
        process = python("-m", "c128_inductor", "build", tmp_path, **cache)
        assert process.returncode == 0, process.stderr

    def times_of_change():  # since root may write anyway
        return {x: x.stat().st_mtime_ns for x in tmp_path.rglob("*")}

    for path in (before := times_of_change()):
        path.chmod(0o555)
    process = python("-m", without_nvcc.__name__, fast_gpu, "cuda", "tilelang", **cache)
    assert process.returncode == 0, process.stderr
    errors = [*map(float, process.stdout.split())]
    assert len(errors) == 7 and all(error < 3e-2 for error in errors), errors
    assert times_of_change() == before
