"""Nothing that a spec says becomes code or a path, and none of it is ignored."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch

import qgen
from qgen import checkpoints
from qgen.compiler import build
from qgen.dsl.errors import SpecError
from qgen.dsl.library import loads
from qgen.dsl.lower.scheme import lower
from qgen.templates.render import render
from tests.dsl.support import model, refusal, spec
from tests.support import assert_same_bytes, randn

PLACES = ("SCHEME", "FORMAT", "RULE", "PARAMETER", "LET", "STORE", "INPUT", "CHOOSE", "PRODUCER", "GAIN")
TEMPLATE = """
format FORMAT = table(-1, -0.25, 0.25, 1)
rule RULE(v) = v * 1.5
producer PRODUCER { input GAIN: f32 = 2; value = x * GAIN }
scheme SCHEME(PARAMETER = 2) {
    dtype = FORMAT; granularity = group(16)
    input INPUT: f32 = 1
    choose CHOOSE in (1, 0.5) by sum(error * error)
    let LET = RULE(amax) / PARAMETER
    store STORE: f16 = LET * CHOOSE * INPUT
    encode = x / STORE; decode = code * STORE
}
"""
# Keywords and well-known names of Python, C++, CUDA, Triton and ninja, and those of qgen's own code.
WORDS = """
    class None match print range torch tl triton qgen qg SCHEME_ Scheme Variant QuantizedTensor Tensor
    reference int float double void const static template typename namespace struct auto goto union asm new
    this xor threadIdx blockIdx dim3 float4 half main NULL EOF errno linux CUDART_VERSION constexpr jit
    arithmetic casts build rule pool default phony subninja include tile job lane v f args given out order
    stored weight kernels quantize dequantize CON nul
""".split()  # noqa: SIM905


def named(**names):
    return re.sub("|".join(PLACES), lambda found: names.get(found[0], f"my_{found[0].lower()}"), TEMPLATE)


def results(backend="torch", device="cpu", **names):
    found, x = qgen.parse_spec(named(**names)), randn(3, 32).to(device)
    [scheme], [producer] = found.values(), found.producers.values()
    given = {names.get("INPUT", "my_input"): 1.25, names.get("GAIN", "my_gain"): 3.0}
    q = qgen.fused_quantize(x, producer, scheme, backend=backend, **given)
    field = getattr(q, names.get("STORE", "my_store"))
    return q, torch.cat([qgen.dequantize(q, backend=backend), field.float()], 1)


def accepted(place, word):
    try:
        return bool(loads(named(**{place: word})))
    except SpecError as error:
        assert re.search("reserved|unexpected", error.message), error
        return False


@pytest.mark.parametrize("place", PLACES)
def test_any_name_works_or_is_refused(place, tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    words, (plain, expected) = [word for word in WORDS if accepted(place, word)], results()
    assert len(words) > 50
    for word in words:
        q, found = results(**{place: word})
        assert_same_bytes(found, expected, word)
        if place in ("SCHEME", "STORE"):
            checkpoints.save({"a.weight": q}, path := tmp_path / f"{word}.safetensors")
            layer = qgen.QuantizedLinear(checkpoints.load(path)["a.weight"], dtype=torch.float32)
            assert_same_bytes(layer.weight, qgen.dequantize(plain), word)


@pytest.mark.parametrize("start", [0, 10, 20, 30])
def test_such_names_compile(start, kernels, device):
    words = iter(WORDS[start + 4 :])
    names = {place: next(word for word in words if accepted(place, word)) for place in PLACES}
    assert_same_bytes(results(kernels, device, **names)[1].cpu(), results()[1])


def test_a_name_reaches_kernels_only_with_an_underscore_after_it():
    library = loads(named(**{place: f"probe{n}" for n, place in enumerate(PLACES)}))
    for unit in (lower(library.scheme("probe0")), library.producer("probe8")):
        for file in ("kernels.cuh", "triton_kernels.py", "reference.py"):
            code = re.sub(r"(#|//) .*|\".*?\"", "", render(unit)[file])
            assert not re.search(r"probe\d(?!_)", code, re.IGNORECASE)


@pytest.mark.parametrize(
    "description",
    ['"""; MARK() #', "\'\'\'\nMARK()", "\\", 'a\\"', "*/ MARK(); /*", "\r#define MARK",
     "{{ MARK() }} {% x %}", "$(MARK) $\n", "\0 \x0c \u2028 MARK \\N{x}", "Größe 😀 [bold]MARK[/]"],
)  # fmt: skip
def test_a_description_stays_text(description):
    def files(text):
        both = named().replace("{ input", f"{{ {json.dumps(text)}; input")
        library = loads(both.replace("    dtype", f"    {json.dumps(text)}\n    dtype"))
        return both, [render(lower(library.scheme("my_scheme"))), render(library.producer("my_producer"))]

    def shape(name, text):
        if name.endswith(".py"):
            return [type(node) for node in ast.walk(ast.parse(text))]
        return re.sub("[0-9a-f]{12}", "", text)

    (text, odd), (_, plain) = files(description), files("plain")
    for found, expected in zip(odd, plain, strict=True):
        assert all(shape(name, found[name]) == shape(name, expected[name]) for name in expected)
    assert qgen.parse_spec(text).producers["my_producer"].description == description.strip()


@pytest.mark.parametrize(
    "name", ["../up", "/tmp/a", "a/b", "a.b", "a b", "a\nb", "_ops", "__init__", "", "é"]
)
@pytest.mark.parametrize("section", ["schemes", "producers", "formats"])
def test_a_name_is_never_a_path(name, section, tmp_path):
    body = {"schemes": {"extends": "nf4"}, "producers": {"value": "x"}, "formats": "int8"}[section]
    (path := tmp_path / "a.yaml").write_text(json.dumps({section: {name: body}}))
    with pytest.raises(SpecError, match="cannot be a name"):
        build.spec_files([path])


def test_the_files_own_name_is_in_no_output(tmp_path):
    (path := tmp_path / 'MARK"""\n.qg').write_text(named())
    files = build.spec_files([path])
    assert {file.parent for file in files} == {Path("my_scheme"), Path("my_producer")}
    assert "MARK" not in "".join(files.values())


@pytest.mark.parametrize(
    "text",
    [
        "scheme s extends nf4 { dtpe = int8 }",
        "scheme s extends nf4 { dtype = int8; dtype = int4 }",
        "scheme s extends nf4 { qmax = 1; fp8_max = 1 }",
        "scheme s extends nf4 { on sm80 { dtpe = int8 } }",
        "scheme s extends nf4 { on sm80 if false { dtpe = int8 } }",
        "scheme s extends nf4 { scale_rule { dtpe = int8 } }",
        "scheme s extends nf4(sise=32) {}",
        "scheme s extends nf4(size=32, size=16) {}",
        "scheme s extends nf4 {}; scheme s extends nf4 {}",
        "scheme family(size) { dtpe = int8 }",
        "scheme family(size) { dtype = int8; dtype = int4 }",
        "scheme family(size, size) {}",
        "rule unused { dtpe = int8 }",
        "rule unused { let a = 1; let a = 2 }",
        "format f = float(exponent=2, mantissa=2, specals=none)",
        "producer p { value = x; valeu = x }",
        "producer p { value = x; value = x }",
        "s: {extends: nf4, dtpe: int8}",
        "s: {extends: nf4, dtype: int8, dtype: int4}",
        "s: {extends: nf4, qmax: 1, fp8_max: 1}",
        "s: {extends: nf4, let: {a: 1}, lets: {a: 2}}",
        "s: {extends: nf4, store: {a: {format: f16, value: amax, pre: row}}}",
        "s: {extends: nf4, on: {sm80: {fi: true}}}",
        "s: {extends: nf4, <<: {dtpe: int8}}",
        "s: {extends: nf4}\nschemes: {s: {extends: nf4}}",
        "s: {extends: nf4}\n---\ns: {extends: nf4}",
        "s: {extends: nf4}\nformat: {f: int8}",
        "rules: {unused: {dtpe: int8}}",
        "producers: {p: {value: x, valeu: x}}",
    ],
)
def test_a_repeated_or_misspelt_key_is_refused(text):
    error = refusal(text, yaml=bool(re.match(r"\w+:", text)))
    assert re.search("unknown|twice|has no", error.message), error


@pytest.mark.parametrize("qmax", ["448", "448.0", "4.48e2", "4.48E+2", "'448'", "+448  # the largest"])
@pytest.mark.parametrize("floor", ["1e-10", "1.0e-10", "1E-10", "0.0000000001"])
def test_numbers_as_people_type_them_in_yaml(qmax, floor):
    text = f"s:\n  dtype: E4M3FN\n  granularity: row\n  fp8_max: {qmax}\n  scale_rule: max(amax, {floor})"
    expected = spec("qmax = 448; scale_rule = max(amax, 1e-10)", "e4m3fn", "row")
    assert model(text, yaml=True) == model(expected)
