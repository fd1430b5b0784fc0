"""List the built-in schemes and producers."""

import argparse

import qgen
from qgen.cli import facts
from qgen.cli.output import say, table
from qgen.dsl import inherit, library
from qgen.dsl.expressions import Name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("word", nargs="?", default="", metavar="WORD", help="only the names that contain it")


def run(args: argparse.Namespace) -> int:
    ready = [_row(name) for name in sorted(qgen.schemes()) if args.word in name]
    families = [row for row in _families() if args.word in row[0]]
    producers = [_producer(name) for name in sorted(qgen.producers()) if args.word in name]
    if not ready and not families and not producers:
        raise ValueError(f"no built-in scheme has {args.word!r} in its name")
    if ready:
        table(["scheme", "bits", "format", "granularity", "description"], ready, numeric=["bits"])
        say(f"\n{facts.BITS_MEANING}")
    if families:
        say('\nThese need arguments, as in "int8(level=column)":\n')
        table(["scheme", "parameters", "description"], families)
    if producers:
        say("\nProducers, which fuse with any scheme:\n")
        table(["producer", "reads", "description"], producers)
    return 0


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
