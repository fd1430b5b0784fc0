"""The peers' own kernels, where they are installed."""

import pytest


def found(peer, name):
    if peer is None:
        pytest.skip(f"needs {name}")
    return peer


@pytest.fixture(scope="module")
def ops():
    from qgen.bench import peers

    return found(peers.vllm(), "vLLM's compiled kernels")


@pytest.fixture(scope="module")
def fp8_kernel():
    from qgen.bench import peers

    return found(peers.sglang("fp8_kernel"), "sglang's fp8_kernel")


@pytest.fixture(scope="module")
def int8_kernel():
    from qgen.bench import peers

    return found(peers.sglang("int8_kernel"), "sglang's int8_kernel")
