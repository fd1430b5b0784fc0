"""Each drop-in's signature against an installed sglang's source, which is parsed and never imported."""

import ast
import functools
import importlib.metadata
import inspect

import pytest
import torch

from qgen.compat import sglang

RELEASE = "1.0.1"
HOMES = {
    "kernels/ops/quantization/fp8_kernel.py": """
        is_fp8_fnuz per_tensor_quant_mla_fp8 per_token_group_quant_fp8
        per_token_group_quant_mla_deep_gemm_masked_fp8 scaled_fp8_quant sglang_per_token_group_quant_fp8
        sglang_per_token_quant_fp8 static_quant_fp8""",
    "kernels/ops/quantization/int8_kernel.py": """
        per_token_group_quant_int8 per_token_quant_int8 sglang_per_token_group_quant_int8""",
    "kernels/ops/gemm/fp8_kernel.py": "w8a8_block_fp8_matmul_deepgemm w8a8_block_fp8_matmul_triton",
    "kernels/ops/gemm/int8_kernel.py": "w8a8_block_int8_matmul",
    "srt/layers/quantization/fp8_utils.py": """
        apply_fp8_linear block_quant_dequant block_quant_to_tensor_quant channel_quant_to_tensor_quant
        input_to_float8 normalize_e4m3fn_to_e4m3fnuz triton_w8a8_block_fp8_linear""",
    "srt/layers/quantization/utils.py": "requantize_with_max_scale",
    "srt/layers/moe/moe_runner/triton_utils/fused_moe.py": "fused_experts",
    "srt/layers/moe/moe_runner/base.py": "MoeRunnerConfig",
}
FILES = {name: path for path, names in HOMES.items() for name in names.split()}
# The defaults that sglang computes, as they come out on a recent NVIDIA GPU.
COMPUTED = {"fp8_dtype": torch.float8_e4m3fn, "cutlass_fp8_supported()": True}
Parameter = inspect.Parameter


@pytest.fixture(scope="module")
def parsed():
    try:
        found = importlib.metadata.distribution("sglang")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs sglang {RELEASE}'s source")
    if found.version.startswith("0."):  # the benchmarks' peer; a later release must fail here if it differs
        pytest.skip(f"needs sglang {RELEASE}'s source, not {found.version}'s")
    return functools.cache(lambda path: ast.parse(found.locate_file(f"sglang/{path}").read_bytes()).body)


def on_cuda(statements):
    """A module's statements, with those of each `if` that a CUDA machine would take."""
    for node in statements:
        if isinstance(node, ast.If):
            yield from on_cuda(node.body if ast.unparse(node.test) == "_is_cuda" else node.orelse)
        else:
            yield node


def definition(statements, name):
    for node in on_cuda(statements):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return definition(statements, ast.unparse(node.value))
    pytest.fail(f"sglang has no {name}")


def value(node):
    if node is None:
        return Parameter.empty
    if (text := ast.unparse(node)) in COMPUTED:
        return COMPUTED[text]
    return getattr(torch, node.attr) if text.startswith("torch.") else ast.literal_eval(node)


def parameters(node):
    if isinstance(node, ast.ClassDef):
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        return [(field.target.id, Parameter.POSITIONAL_OR_KEYWORD, value(field.value)) for field in fields]
    given = node.args
    assert not (given.posonlyargs or given.vararg or given.kwarg)
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    named = [(each.arg, Parameter.POSITIONAL_OR_KEYWORD) for each in given.args]
    named += [(each.arg, Parameter.KEYWORD_ONLY) for each in given.kwonlyargs]
    return [(*pair, value(default)) for pair, default in zip(named, defaults, strict=True)]


def test_every_drop_in_is_listed():
    assert set(FILES) == {name for name in sglang.__all__ if callable(getattr(sglang, name))}


@pytest.mark.parametrize("name", FILES)
def test_signature(parsed, name):
    ours = inspect.signature(getattr(sglang, name)).parameters.values()
    theirs = parameters(definition(parsed(FILES[name]), name))
    assert [(each.name, each.kind, each.default) for each in ours] == theirs
