"""The expert layer in Triton's interpreter as a user has it, without what these tests do to it."""

import pytest

from tests.processes import output, python


def test_a_fresh_interpreter_agrees_with_the_reference():
    pytest.importorskip("triton")
    code = """
        import torch, qgen

        torch.manual_seed(0)
        w13, w2 = (qgen.quantize(torch.randn(2, n, 32), "int8_token") for n in (64, 32))
        given = torch.randn(3, 32).half() / 8, w13, w2, torch.rand(3, 2), torch.rand(3, 2).argsort()
        found, expected = (qgen.moe(*given, backend=name).float() for name in ("triton", "torch"))
        print(float((found - expected).norm() / expected.norm()))
    """
    assert float(output(python(code, TRITON_INTERPRET="1"))) < 2e-3  # a few roundings to fp16
