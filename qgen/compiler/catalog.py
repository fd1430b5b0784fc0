"""Finding schemes and producers: built-in ones by name, and with the compiler, users' by their spec."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from qgen.generated import NAMES, PRODUCERS
from qgen.runtime.core.producer import Producer, find_producers_with
from qgen.runtime.core.scheme import Scheme, find_schemes_with

if TYPE_CHECKING:
    from qgen.dsl.library import Library


class Spec(Mapping[str, Scheme]):
    """A spec's schemes by name. Each is built when it is first asked for, with arguments if it takes any."""

    def __init__(self, library: "Library") -> None:
        self._library = library
        self._built: dict[str, Scheme] = {}

    def __getitem__(self, reference: str) -> Scheme:
        if reference not in self._built:
            if "(" not in reference and reference not in self:
                raise KeyError(f"the spec has no scheme {reference!r}; it has {', '.join(self) or 'none'}")
            self._built[reference] = _build(self._library, reference)
        return self._built[reference]

    @functools.cached_property
    def producers(self) -> dict[str, Producer]:
        """The spec's producers by name."""
        from qgen.compiler.build import build_and_import

        names = self._library.producer_names
        return {name: build_and_import(self._library.producer(name)).PRODUCER for name in names}

    def __contains__(self, name: object) -> bool:
        return name in self._library.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._library.names)

    def __len__(self) -> int:
        return len(self._library.names)

    def __repr__(self) -> str:
        return f"<spec of {', '.join(self)}>"


def schemes() -> list[str]:
    """The names of the built-in schemes."""
    return list(NAMES)


@functools.cache
def scheme(reference: str) -> Scheme:
    """A built-in scheme: "fp8_group128", or with arguments, "fp8_group(size=64)"."""
    if reference in NAMES:
        found: Scheme = importlib.import_module(f"qgen.generated.{reference}").SCHEME
        return found
    from qgen.dsl import library

    return _build(library.builtins(), reference)


def producers() -> list[str]:
    """The names of the built-in producers."""
    return list(PRODUCERS)


def producer(name: str) -> Producer:
    """A built-in producer, such as "rms_norm"."""
    if name not in PRODUCERS:
        raise ValueError(f"there is no built-in producer {name!r}; they are {', '.join(PRODUCERS)}")
    found: Producer = importlib.import_module(f"qgen.generated.{name}").PRODUCER
    return found


def load_spec(path: str | os.PathLike[str]) -> Spec:
    """The schemes of a .qg, .yaml or .yml file. A bad spec raises `SpecError`."""
    from qgen.dsl import library

    return Spec(library.load(path))


def parse_spec(text: str, *, yaml: bool = False) -> Spec:
    """As `load_spec`, from the spec's text."""
    from qgen.dsl import library

    return Spec(library.loads(text, yaml=yaml))


def _build(library: "Library", reference: str) -> Scheme:
    from qgen.compiler.build import build_scheme
    from qgen.dsl.lower.scheme import lower

    return build_scheme(lower(library.scheme(reference)))


def _from_text(name: str, text: str) -> Scheme:
    """The text decides. Where a built-in one has it, the result equals that one."""
    with contextlib.suppress(ValueError):
        if ("(" in name or name in NAMES) and (built_in := scheme(name)).text == text:
            return built_in
    from qgen.compiler.derive import from_text

    return from_text(text)


def _producer_from_text(name: str, text: str) -> Producer:
    if name in PRODUCERS and (built_in := producer(name)).text == text:
        return built_in
    return parse_spec(text).producers[name]


find_schemes_with(scheme, _from_text)
find_producers_with(producer, _producer_from_text)
