"""The entry point that vLLM calls in each of its processes. It imports qgen only once that is chosen."""

import functools
from typing import Any

NAME, BACKEND = "qgen", "QGEN"
RELEASE = (0, 35)


def unsupported() -> str | None:
    from vllm.version import __version__, __version_tuple__

    if tuple(__version_tuple__[:2]) == RELEASE:
        return None
    return f"qgen's plug-in supports vLLM {RELEASE[0]}.{RELEASE[1]}, not {__version__}"


@functools.cache
def register() -> None:
    """Under another release only the method's name is known, so that choosing it says what is wrong."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qgen_vllm.config import CacheDtype, Config

    register_quantization_config(NAME)(Config)
    if unsupported() is None:
        from vllm.config.cache import register_kv_cache_dtype
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        register_kv_cache_dtype(NAME)(CacheDtype)
        register_backend(BACKEND, "qgen.plugins.vllm.attention.Backend")
        # A spawned engine unpickles its config before it calls any plug-in.
        vars(AttentionBackendEnum[BACKEND])["__reduce_ex__"] = lambda protocol: (registered_backend, ())


def registered_backend() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[BACKEND]
