"""Whatever the text, it builds or raises SpecError. QGEN_FUZZ=N tries N texts in each language."""

import os
import random
import re

import pytest
import torch

import qgen
from qgen.dsl.errors import SpecError
from qgen.dsl.library import loads
from qgen.dsl.sema.printer import to_text
from tests.dsl.support import EVERYTHING, EVERYTHING_IN_YAML
from tests.manual import blocks
from tests.random_specs import random_spec

COUNT = int(os.environ.get("QGEN_FUZZ", "400"))
NUMBERS = """
    0 1 -1 2 3 7 8 9 31 33 256 0.5 -0.0 1e-45 1e-50 3e38 1e400 65537 4294967296 inf -inf nan true
""".split()  # noqa: SIM905
MARKS = [*"(){}[],:;=*/%&!|>'\"\\#-?@\n\t\0\x85\u2028\ud800é", "**", "//", "..", "<<: ", "---\n", "!!set "]


def pieces(text):
    return re.findall(r"\d+(?:\.\d+)?(?:e-?\d+)?|\w+|\s+|.", text)


def mangled(seed, yaml):
    """Like is mostly swapped for like, as that gets past the parser."""
    rng = random.Random(seed)
    if yaml:
        texts = [EVERYTHING_IN_YAML, *blocks("language.md", "yaml")]
    else:
        texts = [EVERYTHING, random_spec(seed), *blocks("language.md", "qg"), *blocks("fused.md", "qg")]
    words = [word for word in pieces("".join(texts)) if word.isidentifier()]
    text = pieces(rng.choice([*texts, texts[0], texts[1]]))
    for _ in range(rng.choice([1, 1, 2, 4])):
        test, choices = rng.choice(
            [(str.isdigit, NUMBERS)] * 2 + [(str.isalpha, words)] * 2 + [(bool, MARKS)]
        )
        if places := [n for n, piece in enumerate(text) if test(piece[:1])]:
            text[rng.choice(places)] = rng.choice(["", *choices])
    text = "".join(text).split("\n")
    if rng.random() < 0.2:
        moved = text.pop(rng.randrange(len(text)))
        for _ in range(rng.randrange(3)):
            text.insert(rng.randrange(len(text) + 1), moved)
    return "\n".join(text)


def build_and_run(text, yaml):
    library, spec = loads(text, yaml=yaml), qgen.parse_spec(text, yaml=yaml)
    assert list(spec.producers) == list(library.producer_names)
    for name, scheme in spec.items():
        assert loads(to_text(library.scheme(name))).scheme(name) == library.scheme(name)
        variant = scheme.on(None)
        if variant.quantizer:
            given = {each.name: 1.0 for each in variant.inputs}
            q = qgen.quantize(torch.randn(3, 70), scheme, backend="torch", **given)
            assert qgen.dequantize(q, backend="torch").shape == (3, 70)


@pytest.mark.parametrize("yaml", [False, True])
def test_a_mangled_spec_builds_or_is_refused(yaml, tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    refused = 0
    for seed in range(COUNT):
        text = mangled(seed, yaml)
        try:
            build_and_run(text, yaml)
        except SpecError as error:
            assert error.hint and str(error).startswith(f"<spec>:{error.line}:{error.column}: "), text
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text!a}")
            raise
    assert COUNT / 2 < refused < COUNT * 0.95
