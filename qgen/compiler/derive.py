"""Schemes made from other schemes, and from the text that each carries."""

import functools
from collections.abc import Callable
from dataclasses import replace

from qgen.compiler.build import build_scheme
from qgen.dsl import library
from qgen.dsl.errors import SpecError
from qgen.dsl.ir import model
from qgen.dsl.ir.expressions import Call, Name, Number, names_in
from qgen.dsl.ir.formats import FloatFormat
from qgen.dsl.ir.levels import Level
from qgen.dsl.lower.scheme import lower
from qgen.runtime.core.scheme import Scheme


def _model(text: str) -> model.Scheme:
    found = library.loads(text, "<stored spec>")
    if len(found.names) != 1:
        raise ValueError(f"a stored spec must hold one scheme, not {len(found.names)}")
    return found.scheme(found.names[0])


@functools.cache
def from_text(text: str) -> Scheme:
    return build_scheme(lower(_model(text)))


def _changed(scheme: Scheme, suffix: str, change: Callable[[model.Variant], model.Variant]) -> Scheme:
    old = _model(scheme.text)
    name = old.name.removesuffix(suffix)[:48] + suffix
    return build_scheme(lower(replace(old, name=name, variants=tuple(map(change, old.variants)))))


@functools.cache
def with_scale_format(scheme: Scheme, format: FloatFormat) -> Scheme:
    """The field `scale` is rounded to this format before anything reads it, and a positive one stays so."""

    def changed(field: model.Definition) -> model.Definition:
        if not isinstance(field, model.Store) or field.name != "scale" or field.value is None:
            return field
        at = field.at
        least = Number(format.value(1), at=at)
        return replace(field, format=format, value=Call(Name("max", at=at), (field.value, least), at=at))

    return _changed(
        scheme, f"_{format.name}", lambda v: replace(v, definitions=tuple(map(changed, v.definitions)))
    )


@functools.cache
def with_levels(scheme: Scheme, levels: tuple[tuple[Level, Level], ...]) -> Scheme:
    """A decode-only scheme that holds the same fields, with those of each first level at the second."""
    finer = dict(levels)

    def changed(variant: model.Variant) -> model.Variant:
        needed, kept = {name.text for name, _ in names_in(variant.decode)}, list[model.Definition]()
        for each in reversed(variant.definitions):
            level = each.level and finer.get(each.level, each.level)
            if isinstance(each, model.Store) and level:
                kept.append(replace(each, level=level, value=None))
            elif isinstance(each, model.Let) and each.name in needed:
                kept.append(replace(each, level=level))
                needed |= {name.text for name, _ in names_in(each.value)}
        block = finer.get(variant.block, variant.block)
        book = variant.codebook and replace(
            variant.codebook, level=finer.get(own := variant.codebook.level, own)
        )
        return replace(variant, block=block, definitions=tuple(reversed(kept)), encode=None, codebook=book)

    try:
        if any(len(variant.formats) > 1 for variant in scheme.variants):
            raise ValueError("it chooses among formats")
        return from_text(_changed(scheme, "_joined", changed).text)
    except ValueError as error:
        reason = error.message if isinstance(error, SpecError) else error
        raise ValueError(f"{scheme} cannot keep a field for each part: {reason}") from None
