"""List the built-in schemes and producers, and on request those that copy another library's bits."""

import argparse
import re

import qgen
from qgen.cli import facts
from qgen.cli.output import say, table
from qgen.dsl import library
from qgen.dsl.ir.expressions import Name
from qgen.dsl.sema import inherit

PAGE_HEAD = """# Built-in schemes

`qgen list --markdown` writes this page from the specs in `dsl/specs/`.
`qgen show SCHEME` prints one's whole spec."""

DIALECTS = ("compressed_tensors.qg", "fouroversix.qg", "sglang.qg", "torchao.qg", "vllm.qg", "vllm_fused.qg")
"""The specs that copy other libraries."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", metavar="WORD", help="only the names that contain it")
    parser.add_argument("--all", action="store_true", help="with other libraries' dialects, as WORD does")
    parser.add_argument("--markdown", action="store_true", help="as a page of the manual")


def run(args: argparse.Namespace) -> int:
    sections = _sections(args.word, dialects=False)
    if with_dialects := bool(args.all or args.word or args.markdown):
        sections += _sections(args.word, dialects=True)
    if not (shown := [section for section in sections if section[2]]):
        raise ValueError(f"no built-in scheme has {args.word!r} in its name")
    if args.markdown:
        print(PAGE_HEAD, *(_markdown(*section) for section in shown), sep="\n\n")
        return 0
    for number, (lead, header, rows) in enumerate(shown):
        say("\n" * (number > 0) + f"{lead}\n")
        table(header, rows, numeric=["bits"])
    if not with_dialects:
        say("\n--all adds the dialects that give the very bits of vLLM, sglang, torchao and others.")
    return 0


def _sections(word: str, dialects: bool) -> list[tuple[str, list[str], list[list[str]]]]:
    namespace = library.builtins()._namespace
    declared = {**namespace.schemes, **namespace.producers}
    names = sorted(
        n for n, each in declared.items() if word in n and (each.at.source.file in DIALECTS) == dialects
    )
    return [
        (
            "Dialects, which give another library's bits:" if dialects else facts.BITS_MEANING,
            ["scheme", "bits", "format", "granularity", "description"],
            [_row(name) for name in names if name in qgen.schemes()],
        ),
        (
            "Dialects that need arguments:"
            if dialects
            else 'These need arguments, as in "int8(level=column)":',
            ["scheme", "parameters", "description"],
            [row for row in _families() if row[0] in names],
        ),
        (
            "Dialects of producers:" if dialects else "Producers, which fuse with any scheme:",
            ["producer", "reads", "description"],
            [_producer(name) for name in names if name in qgen.producers()],
        ),
    ]


def _markdown(lead: str, header: list[str], rows: list[list[str]]) -> str:
    escaped = [[f"`{name}`", *(re.sub(r"([|*<])", r"\\\1", cell) for cell in rest)] for name, *rest in rows]
    lines = [[word.capitalize() for word in header], ["---"] * len(header), *escaped]
    return "\n".join([lead, "", *(f"| {' | '.join(cells)} |" for cells in lines)])


def _producer(name: str) -> list[str]:
    producer = qgen.producer(name)
    return [name, ", ".join(producer.names), producer.description]


def _row(name: str) -> list[str]:
    scheme = qgen.scheme(name)
    variant = scheme.variants[0]
    bits, codes = facts.bits_per_value(variant), facts.code_format(variant)
    return [name, bits, codes, str(variant.levels[0]), scheme.description]


def _families() -> list[list[str]]:
    built_in = library.builtins()
    namespace, rows = built_in._namespace, []
    for name, declaration in sorted(namespace.schemes.items()):
        # Those without a description are only parts of others.
        if name not in built_in.names and declaration.description:
            parameters = inherit.parameter_names(inherit.lineage(Name(name, at=declaration.at), namespace))
            rows.append([name, ", ".join(parameters), declaration.description])
    return rows
