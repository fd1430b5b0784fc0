"""Choices and repeats: the statements that work out a scheme's values more than once."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from qgen.dsl import limits
from qgen.dsl.errors import SpecError, beyond_limit
from qgen.dsl.ir.expressions import Expr
from qgen.dsl.ir.formats import Cast
from qgen.dsl.ir.levels import ALL, ELEMENT, Level
from qgen.dsl.ir.model import Carry, Choice, Variant
from qgen.dsl.ir.program import Turns
from qgen.dsl.lower.coder import Coder
from qgen.dsl.sema.evaluate import Value

LARGEST_CELL = 8192
"""A loop runs within a tile. One with statistics of larger cells, other than rows, is written out."""


class Searcher(Coder):
    def __init__(self, variant: Variant, casts: Sequence[Cast], levels: Sequence[Level]) -> None:
        super().__init__(variant, casts)
        self.levels = ELEMENT, *levels
        # Coarser ones come first, and work out the finer ones afresh for each candidate or turn.
        found = [each for each in variant.definitions if isinstance(each, Choice | Carry)]
        self.searches = sorted(found, key=lambda each: -self.levels.index(each.level))
        self._check_searches()
        self.tried = {
            each.name: self.dependencies.of(
                *([each.criterion] if isinstance(each, Choice) else (c.then for c in self._carries(each)))
            )
            for each in found
        }
        """What each reads for every candidate or turn."""

    @abstractmethod
    def define(self, name: str) -> Value: ...

    def _carries(self, carry: Carry) -> list[Carry]:
        return [each for each in self.searches if isinstance(each, Carry) and each.turns == carry.turns]

    def _check_searches(self) -> None:
        trials = turns = 1
        for position, search in enumerate(self.searches):
            if not search.turns:
                assert isinstance(search, Choice)
                trials *= len(search.candidates)
            elif isinstance(search, Choice) or search is self._carries(search)[0]:
                turns *= search.turns.count
            if trials > limits.TRIALS:
                raise beyond_limit("too many combinations to try", limits.TRIALS, search.at, "list fewer")
            if trials * turns > limits.ALL_TURNS:
                raise beyond_limit("too many turns in all", limits.ALL_TURNS, search.at, "take fewer")
            needed = self.dependencies.closure([search.name])
            for later in self.searches[position + 1 :]:
                if later.name in needed:
                    what = "candidates" if isinstance(search, Choice) else "first values"
                    kind = "choice" if isinstance(later, Choice) else "carry"
                    message = f"the {what} of {search.name} depend on the finer {kind} {later.name}"
                    raise SpecError(message, search.at, "make both choices at one level")

    def compute(self, wanted: Iterable[str]) -> None:
        needed = self.dependencies.closure(wanted)
        # Settling one takes the others that it sees.
        for _ in self.searches:
            unsettled = [name for name in needed if name in self.tried and name not in self.values]
            seen = [read for name in unsettled for read in self.tried[name]]
            involved = self.dependencies.closure([*needed, *seen])
            if involved == needed:
                break
            needed = involved
        for search in self.searches:
            if search.name in needed and search.name not in self.values:
                self._define_all(self.dependencies.closure(self.dependencies.reads[search.name]))
                if isinstance(search, Carry):
                    self._repeat(self._carries(search))
                elif not (search.turns and self._decide_in_a_loop(search, search.turns)):
                    self._decide(search)
        self._define_all(self.dependencies.closure(wanted))

    def _define_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.graph.spend()
            if name not in self.values:
                self.values[name] = self.define(name)

    def _at(self, level: Level, expr: Expr, what: str) -> Value:
        self.level = self.variant.block if level == ELEMENT else level
        value = self.number(expr)
        return value._replace(level=level) if level == ELEMENT else self.fitted(value, expr, what)

    def _trial(self, choice: Choice, candidate: Value) -> tuple[Value, dict[str, Value]]:
        """Its cost, and all that the criterion reads."""
        before, self.values = self.values, {**self.values, choice.name: candidate}
        self.compute(self.tried[choice.name])
        cost = self._at(choice.level, choice.criterion, f"the choice {choice.name}")
        found, self.values = self.values, before
        self.graph.at = choice.at
        return cost, found

    def _decide(self, choice: Choice) -> None:
        """Writes every candidate out, and keeps the winner's values."""
        trials = [
            self._trial(
                choice,
                Value(self.graph.const(index), choice.level)
                if choice.formats
                else self._at(choice.level, candidate, choice.name),
            )
            for index, candidate in enumerate(choice.candidates)
        ]
        least, best = trials[0]
        for cost, values in trials[1:]:
            wins = self.apply("lt", cost, least, truth=True)
            least = self.where(wins, cost, least)
            for name in [name for name in best if best[name].node != values[name].node]:
                self._check_follows(name, best[name].level, choice)
                best[name] = self.where(wins, values[name], best[name])
        self.graph.name(best[choice.name].node, choice.name)
        self.values = best

    def _decide_in_a_loop(self, choice: Choice, turns: Turns) -> bool:
        """Only the winner and its cost are carried. What follows from it is worked out once more."""
        graph, first = self.graph, self.graph.const(turns.start)
        graph.at = choice.at
        turn = graph.name(graph.turn(turns), f"tried_{choice.name}")
        cost, values = self._trial(choice, Value(turn, choice.level))
        if not self._fits_a_tile(turn):
            return False
        for name, value in values.items():
            if turn in graph.loops[value.node]:
                self._check_follows(name, value.level, choice)
        least, best = (graph.carried(each, turn, choice.level) for each in (graph.const(math.inf), first))
        graph.name(least, f"cost_of_{choice.name}"), graph.name(best, choice.name)
        wins = graph.apply("or", graph.apply("lt", cost.node, least), graph.apply("eq", turn, first))
        then = {least: graph.where(wins, cost.node, least), best: graph.where(wins, turn, best)}
        self.values[choice.name] = Value(graph.loop(turn, then)[1], choice.level)
        return True

    def _check_follows(self, name: str, level: Level, choice: Choice) -> None:
        if not level.within(choice.level):
            message = f"{name} is per {level}, but judges a choice that it follows, made per {choice.level}"
            raise SpecError(message, choice.at, f"choose per {level}, or keep {name} out of the criterion")

    def _repeat(self, carries: list[Carry]) -> None:
        graph, before = self.graph, self.values

        def named(nodes: list[int]) -> dict[str, Value]:
            pairs = zip(carries, nodes, strict=True)
            return {each.name: Value(graph.name(node, each.name), each.level) for each, node in pairs}

        def after(nodes: list[int]) -> list[int]:
            self.values = before | named(nodes)
            self.compute(self.tried[carries[0].name])
            return [self._at(each.level, each.then, each.name).node for each in carries]

        found = [self._at(each.level, each.start, each.name).node for each in carries]
        turn = graph.turn(replace(carries[0].turns, name=""))
        held = [graph.carried(node, turn, each.level) for each, node in zip(carries, found, strict=True)]
        then = dict(zip(held, after(held), strict=True))
        if self._fits_a_tile(turn):
            found = graph.loop(turn, then)
        else:
            for _ in range(carries[0].turns.count):
                found = after(found)
        self.values = before | named(found)

    def _fits_a_tile(self, turn: int) -> bool:
        inside = zip(self.graph.nodes[turn:], self.graph.loops[turn:], strict=True)
        levels = {node.level for node, loops in inside if node.op == "reduce" and turn in loops}
        return all(
            ALL not in each.extents[:2] and each.rows * each.columns <= LARGEST_CELL for each in levels
        )
