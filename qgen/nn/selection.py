"""Which of a model's layers are quantized."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

USUAL = (
    "*embed*", "wte", "wpe", "shared", "token_embd", "position_embd", "relative_attention_bias",
    "lm_head", "gate", "router", "shared_expert_gate", "ffn_gate_inp", "classifier", "score",
)  # fmt: skip
"""Embeddings, heads and routers, which are small or sensitive, and are left alone."""
WHOLE_NAMES = ("output",)
"""A head's name in GGUF. Deeper in a model it names other things."""


def is_skipped(name: str, patterns: Iterable[str]) -> bool:
    """A pattern matches any run of the name's parts, so that of a module covers all within it."""
    dotted = f".{name}."
    return any(fnmatchcase(dotted, f"*.{pattern}.*") for pattern in patterns)


def is_usually_skipped(name: str) -> bool:
    """Only the layer's own name counts, as "language_embedder.layers.0.up" is no embedding."""
    *parents, own = name.removesuffix(".weight").split(".")
    return (
        is_skipped(own, USUAL)
        or parents[-1:] in (["router"], ["lm_head"])
        or (not parents and own in WHOLE_NAMES)
    )


def check_patterns(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(is_skipped(name, [pattern]) for name in names):
            raise ValueError(f"the pattern {pattern!r} matches nothing to skip")
