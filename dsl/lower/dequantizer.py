"""What a scheme's names mean while dequantizing."""

from qgen.dsl.errors import SpecError
from qgen.dsl.ir.expressions import Call, Expr, Name, head
from qgen.dsl.ir.levels import ELEMENT
from qgen.dsl.ir.model import Choice, Let, Store
from qgen.dsl.ir.program import Program
from qgen.dsl.lower.coder import Coder
from qgen.dsl.parse import vocabulary
from qgen.dsl.passes import fold
from qgen.dsl.sema.evaluate import Value, constant
from qgen.dsl.sema.printer import f32_text


class Dequantizer(Coder):
    def program(self) -> Program:
        # Fields, choices and codes are read back, so what they were computed from does not matter.
        lets = {name: let for name, let in self.definitions.items() if isinstance(let, Let)}
        reads = {name: names if name in lets else [] for name, names in self.dependencies.reads.items()}
        wanted = self.dependencies.reads["error"] if self.variant.encode else lets
        for name in self.dependencies.closure(wanted, reads):
            if name in lets:
                self.values[name] = self.let(lets[name])
        return self.graph.program([self.number(self.variant.decode).node])

    def read(self, name: Name) -> Value:
        graph, definition = self.graph, self.definitions.get(name.text)
        if name.text == "code":
            codes = graph.add("codes", level=ELEMENT)
            node = self.for_dtype(lambda cast: graph.add("decode", codes, detail=cast.format)).node
            node = graph.add("entry", codes, detail=self.codebook) if self.codebook else node
            return Value(graph.name(node, "code"), ELEMENT)
        if name.text in vocabulary.FACTS:
            return self.fact(name)
        if name.text == "index" and definition is None:
            return self.place_in_block(name)
        if isinstance(definition, Choice):
            definition = self._keeper(definition, name)
        if isinstance(definition, Store):
            bits = graph.add("field", detail=definition.name, level=definition.level)
            node = graph.add("decode", bits, detail=definition.format)
            return Value(graph.name(node, definition.name), definition.level)
        if isinstance(definition, Let):
            return self.values[name.text]
        raise self._unavailable(name)

    def call(self, call: Call) -> Value:
        if head(call) in vocabulary.FUNCTIONS:
            raise self._unavailable(call)
        return super().call(call)

    def _unavailable(self, expr: Expr) -> SpecError:
        hint = "decode sees only code, stored fields, constants and lets made from those"
        return SpecError(f"decode cannot use {head(expr)}", expr.at, hint)

    def _keeper(self, choice: Choice, use: Name) -> Store:
        """The field that remembers a choice."""
        store = next((store for store in self.variant.stores if store.value == use), None)
        if store is None:
            hint = f"add a field such as `store picked: uint8 = {choice.name}`"
            raise SpecError(f"decode needs the choice {choice.name}, which is not stored", use.at, hint)
        for index, candidate in enumerate(choice.candidates):
            try:
                number = float(index) if choice.formats else constant(candidate)
            except SpecError:
                message = f"decode cannot use {choice.name}, whose candidates are not plain numbers"
                raise SpecError(message, use.at, f"read the field {store.name}") from None
            if not fold.holds(store.format, number):
                message = f"{store.format.name} cannot hold {f32_text(number)}, which {choice.name} may be"
                raise SpecError(message, store.at, "use a wider format")
        return store
