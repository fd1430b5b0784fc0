"""Model to programs."""

from collections.abc import Sequence

from qgen.dsl.errors import SpecError
from qgen.dsl.ir import model
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import COLUMN, ELEMENT, TENSOR, Level
from qgen.dsl.ir.program import SEED, Branch, Field, Input, Lowered, Program, Reduction
from qgen.dsl.ir.records import Record
from qgen.dsl.lower.dequantizer import Dequantizer
from qgen.dsl.lower.elements import codebook, element_casts
from qgen.dsl.lower.placement import place
from qgen.dsl.lower.quantizer import Quantizer
from qgen.dsl.sema.dependencies import Dependencies
from qgen.dsl.sema.evaluate import constant
from qgen.dsl.sema.printer import to_text

_SEARCHES = model.Choice | model.Carry


def lower(scheme: model.Scheme) -> Lowered:
    branches = tuple(_branch(variant) for variant in scheme.variants)
    return Lowered(scheme.reference, scheme.description, to_text(scheme), branches)


def _branch(variant: model.Variant) -> Branch:
    casts, chain = element_casts(variant), _chain(variant)
    dequantize = Dequantizer(variant, casts).program()
    quantize = None if variant.encode is None else _quantize(variant, casts, chain)
    nodes = quantize.nodes if quantize else ()
    fields = tuple(Field(store.name, store.format, store.level) for store in variant.stores)
    # An input that nothing reads is left out, so that passing it is refused rather than ignored.
    read = {node.detail for node in nodes if node.op == "input"}
    inputs = tuple(
        Input(d.name, d.level, None if d.default is None else constant(d.default))
        for d in variant.definitions
        if isinstance(d, model.Input) and d.name in read
    )
    if any(node.op == "noise" for node in nodes):
        named: list[Input | Field | model.Codebook | None] = [*inputs, *fields, variant.codebook]
        if any(each and each.name == SEED for each in named):
            raise SpecError(f"{SEED} is what stochastic rounding takes", variant.at, "rename the spec's own")
        inputs += (Input(SEED, TENSOR, None, is_seed=True),)
    used = {variant.block, *(each.level for each in (*fields, variant.codebook) if each)}
    fields += tuple(filter(None, [codebook(variant, casts)]))
    used |= {node.level for node in nodes if node.op in ("reduce", "input")}
    used |= {node.detail.over for node in nodes if isinstance(node.detail, Reduction)}
    levels = tuple(level for level in chain if level in used)
    record = place(variant, casts, levels)
    _check_runs(variant, levels, record)
    formats = tuple(cast.format for cast in casts)
    return Branch(
        variant.archs, formats, levels, fields, inputs, record, quantize, dequantize, variant.rotation
    )


def _check_runs(variant: model.Variant, levels: Sequence[Level], record: Record | None) -> None:
    size = variant.rotation.size if variant.rotation else 1
    for width in (*(level.columns for level in levels), record.span if record else 1):
        if width % size and size % width:
            message = f"the transform's runs of {size} straddle the scheme's groups of {width}"
            raise SpecError(message, variant.at, "one must divide the other")


def _chain(variant: model.Variant) -> list[Level]:
    """The block, then each coarser level that a statement names."""
    chain = [variant.block]
    for definition in variant.definitions:
        level = definition.level
        if level is None or level in (ELEMENT, *chain):
            continue
        if level == COLUMN and not variant.block.within(level) and not isinstance(definition, _SEARCHES):
            continue  # it crosses the blocks, and holds no statistic
        if not variant.block.within(level):
            message = f"{definition.name} is per {level}, which does not hold whole blocks of {variant.block}"
            raise SpecError(
                message, definition.at, "granularity is the finest level; the others are made of it"
            )
        for other in chain:
            if not other.within(level) and not level.within(other):
                message = f"{definition.name} is per {level}, which straddles {other}"
                raise SpecError(message, definition.at, "each level of a scheme must lie within the next")
        chain.insert(sum(other.within(level) for other in chain), level)
    return chain


def _quantize(variant: model.Variant, casts: Sequence[Cast], chain: Sequence[Level]) -> Program:
    givable = set(Dependencies(variant).closure(["code"])) & {store.name for store in variant.stores}
    program = Quantizer(variant, casts, chain, givable).program()
    # Folding can show that encode does not depend on a field that it names.
    live = {program.results[0]}
    for position in reversed(range(len(program.nodes))):
        if position in live:
            live.update(program.nodes[position].args)
    reached = {str(node.detail) for node in map(program.nodes.__getitem__, live) if node.op == "given"}
    return program if reached == givable else Quantizer(variant, casts, chain, reached).program()
