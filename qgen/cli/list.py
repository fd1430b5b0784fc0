"""List the built-in schemes and producers."""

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", metavar="WORD", help="only the names that contain it")
    parser.add_argument("--markdown", action="store_true", help="as a page of the manual")


def run(args: argparse.Namespace) -> int:
    sections = [
        (
            facts.BITS_MEANING,
            ["scheme", "bits", "format", "granularity", "description"],
            [_row(name) for name in sorted(qgen.schemes()) if args.word in name],
        ),
        (
            'These need arguments, as in "int8(level=column)":',
            ["scheme", "parameters", "description"],
            [row for row in _families() if args.word in row[0]],
        ),
        (
            "Producers, which fuse with any scheme:",
            ["producer", "reads", "description"],
            [_producer(name) for name in sorted(qgen.producers()) if args.word in name],
        ),
    ]
    if not (shown := [section for section in sections if section[2]]):
        raise ValueError(f"no built-in scheme has {args.word!r} in its name")
    if args.markdown:
        print(PAGE_HEAD, *(_markdown(*section) for section in shown), sep="\n\n")
        return 0
    for number, (lead, header, rows) in enumerate(shown):
        say("\n" * (number > 0) + f"{lead}\n")
        table(header, rows, numeric=["bits"])
    return 0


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
