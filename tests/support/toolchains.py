"""Changes what the machine seems to have installed."""

from c128_inductor.kernels.runtime import backends, nvcc, tilelang_host, toolkit, triton_host


def forget_toolchain():
    for answer in (
        toolkit.why_missing,
        toolkit.version,
        nvcc.why_unsupported,
        nvcc.why_unusable,
        tilelang_host.why_unavailable,
        triton_host.why_unavailable,
        backends._is_cached,
        backends._warn_once,
    ):
        answer.cache_clear()
    backends.faults_met.clear()
    backends._best_modules.clear()


def hide_nvcc(monkeypatch):
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    forget_toolchain()
