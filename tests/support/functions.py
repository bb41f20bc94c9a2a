"""Expressions that use every function that a mod may use."""

import torch
import torch.nn.functional as F

# Of a score and a learned number.
OF_SCORES = {
    "arithmetic": lambda s, w: (1 - s) * w / (2 + w.square()) - torch.add(s, w, alpha=2) + (+w),
    "exponentials": lambda s, w: torch.exp(-s.abs()) + torch.exp2(w / 4) + 0.5**w,
    "logarithms": lambda s, w: (s * s).log1p() + (w * w + 1).log() + (s.abs() + 1).log10(),
    "log2": lambda s, w: torch.log2(s * s + w * w),
    "roots": lambda s, w: (s * s + 1).sqrt() * (w * w + 1).rsqrt() + (w.abs() + 1).reciprocal(),
    "powers": lambda s, w: s**3 / 9 + (s.abs() + 1) ** w.tanh() + (w * w + 1) ** -1.5,
    "angles": lambda s, w: torch.sin(s * w) + w.cos() * s.erf(),
    "bounds": lambda s, w: s.clamp(-0.5, 0.5) + torch.maximum(s, w) - torch.min(s, -w).clip(min=-1),
    "choices": lambda s, w: s.where(s > w, 2 * w).masked_fill(w < -1, 0.5) + torch.lerp(s, w, 0.25),
    "rounding": lambda s, w: s * (w.floor() + w.ceil() + w.trunc() + w.round() + w.sign()) / 5,
    "remainders": lambda s, w: (
        s % 0.75 + torch.fmod(s, w.abs() + 0.5) + s * (w.detach() // 0.5) / 4
    ),
    "sigmoids": lambda s, w: torch.sigmoid(9 * s) + F.logsigmoid(w) + F.softplus(s * w, 2, 3),
    "activations": lambda s, w: F.relu(s) + F.leaky_relu(w, 0.1) + F.silu(s * w),
    "gelu": lambda s, w: F.gelu(s) + F.gelu(w, approximate="tanh"),
    "detach": lambda s, w: s * (s + w).detach() + w.clone() * w.isfinite(),
}

# Of two integers of either sign, the second odd.
OF_INDICES = {
    "division": lambda i, j: i // j + i // 4 - i // -3 + torch.div(i, j, rounding_mode="trunc"),
    "remainders": lambda i, j: i % j + i % 4 + j % -3 + torch.fmod(i, j) + 9 % j,
    "bits": lambda i, j: (i & j) + (i | 5) - (i ^ j) + ~i + (j << 1) + (i >> 2),
    "comparisons": lambda i, j: 1 * (i < j) + 2 * (i >= 1) + 4 * (i != j) + (j >= 3) + (i == -2),
    "logic": lambda i, j: torch.logical_xor(i, j > 0) | ~(i > 0) * torch.logical_not(i + 2),
    "powers": lambda i, j: i**2 % 7 + 2 ** (j.abs() // 2) + i.abs().clamp(2, 5).long(),
    "ties": lambda i, j: (j / 2).round() + (2 ** j.abs()).float().log2().floor(),
    "constants": lambda i, j: torch.full_like(i, 3) + i.new_ones(()) + torch.tensor(2) * j,
}
