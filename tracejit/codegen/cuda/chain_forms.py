"""Takes a chain's kernel apart into its products, maps and reductions, and chooses its tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from tracejit.codegen.chain_parts import ChainParts, is_exponential
from tracejit.codegen.cuda.chain_engines import ChainTiles, FirstProduct, SecondProduct
from tracejit.codegen.cuda.panels import Panel
from tracejit.codegen.cuda.sizes import tile_counter
from tracejit.ir.arithmetic import SPLIT_SCALE, Arithmetic
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, is_bfloat16, is_half
from tracejit.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Dot,
    Expression,
    Rewriter,
    Within,
    accesses,
    replaced,
    select,
    unwidened,
    walk,
    widened,
)
from tracejit.ir.index import Index, Variable, ceil_divide, round_up, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.target import CudaTarget

# The best first. A kernel takes the first that fits its registers and shared memory, and fills the card.
WARPGROUP_TILES = [
    ChainTiles(4, 2, 64, 3, warpgroups=True),
    ChainTiles(8, 1, 64, 3, warpgroups=True),
    ChainTiles(8, 1, 32, 3, warpgroups=True, holds_rows=False),
    ChainTiles(4, 1, 64, 3, warpgroups=True),
    ChainTiles(4, 1, 32, 3, warpgroups=True, holds_rows=False),
]
WARP_TILES = [
    ChainTiles(4, 2, 64, 2),
    ChainTiles(4, 2, 32, 2),
    ChainTiles(4, 1, 64, 2),
    ChainTiles(4, 1, 32, 2),
    ChainTiles(4, 1, 32, 2, holds_rows=False),
    ChainTiles(4, 1, 16, 2, holds_rows=False),
    ChainTiles(2, 1, 16, 2, holds_rows=False),
    ChainTiles(1, 1, 16, 2, holds_rows=False),
]
_MOST_REGISTERS = 176  # for tiles and sums, which leaves enough for addresses and maps


class TileTerms(NamedTuple):
    """What is computed at each element of a tile."""

    maximum: Expression | None
    totals: list[Expression]
    weights: list[Expression]  # of the second products, before any rounding to 16 bits

    @property
    def roots(self) -> list[Expression]:
        return [*([self.maximum] if self.maximum else []), *self.totals, *self.weights]

    def given(self, truths: Mapping[Expression, Expression]) -> TileTerms:
        """Return the terms where some tests are known to be TRUE or FALSE. Their products stay as they are."""

        def folded(x: Expression) -> Expression:
            match x:
                case Apply(name="where", operands=operands) if operands[0] in (TRUE, FALSE):
                    return select(*operands)
                case Apply(name="invert", operands=(operand,)) if operand in (TRUE, FALSE):
                    return FALSE if operand is TRUE else TRUE
            return known.get(x, x)

        known = dict(truths)
        known |= {replaced(x, folded): x for x in walk(self.roots) if isinstance(x, Dot)}
        totals, weights = ([replaced(term, folded) for term in terms] for terms in (self.totals, self.weights))
        return TileTerms(self.maximum and replaced(self.maximum, folded), totals, weights)


class ChainForm(ChainParts):
    """The parts of a chain's kernel. Its products are known once it has been told to `arrange` them."""

    def __init__(self, kernel: Kernel, target: CudaTarget, aligned: frozenset[Buffer] = frozenset()) -> None:
        super().__init__(kernel)
        self._target, self._aligned = target, aligned
        self._operands = [self._second_operands(*statement.value.operands) for statement in self.products]
        self.general = TileTerms(
            self.maximum.value if self.maximum else None,
            [statement.value for statement in self.totals],
            [weight for weight, _, _ in self._operands],
        )
        holding = {test: TRUE for test in self.chain.usual if isinstance(test, Within)}
        failing = {test.operands[0]: FALSE for test in self.chain.usual if test not in holding}
        self.usual = self.general.given(holding | failing)
        # A product under an exponential comes first, so that the others are computed while the threads work on it.
        exponents = [x for x in walk(self.general.roots) if isinstance(x, Apply) and x.name == "exp"]
        self.dots = [x for x in walk([*exponents, *self.general.roots]) if isinstance(x, Dot)]
        self.column_values = list(self._column_values())
        self.gain = self._gain()
        assert set(self.chain.deferred) <= set(kernel.expressions)

    def _gain(self) -> float | None:
        """Return the gain of a softmax whose weights are 16-bit floats, which hide the rounding that it adds.

        With it, no weight is flushed that would not be zero anyway. A softmax that is only summed needs none.
        """
        terms = [*self.general.totals, *self.general.weights]
        if not (self.maximum and self.chain.weighs and all(map(is_exponential, terms))):
            return None
        if any(is_split or not is_half(operand.dtype) for _, operand, is_split in self._operands):
            return None
        if all(operand.dtype == FLOAT16 for _, operand, _ in self._operands):
            return 1
        operands = [operand for _, operand, _ in self._operands]
        floats = {x.dtype for x in [*walk(terms), *operands] if is_exponential(x) or x in operands}
        is_approximate = self.chain.precision != "highest" and FLOAT16 not in floats and FLOAT64 not in floats
        return SPLIT_SCALE if is_approximate else None

    def ranked_tiles(self) -> list[ChainTiles]:
        """Return the configurations that fit the card, the most promising first."""
        fitting = [
            tiles for tiles in self._candidates() if self.arrange(tiles)._shared_bytes() <= self._target.shared_bytes
        ]
        light = [tiles for tiles in fitting if self.arrange(tiles)._registers() <= _MOST_REGISTERS]
        return light or sorted(fitting, key=lambda tiles: tiles.sums)

    def _method(self, operand: Expression) -> Arithmetic:
        if self._target.capability < (8, 0):
            return Arithmetic.FMA
        if operand.dtype != FLOAT32:
            return Arithmetic.HALF if is_half(operand.dtype) else Arithmetic.DOUBLE
        return {"highest": Arithmetic.FMA, "default": Arithmetic.SPLIT, "fast": Arithmetic.TF32}[self.chain.precision]

    def _second_operands(self, weight: Expression, operand: Expression) -> tuple[Expression, Expression, bool]:
        """Return a second product's weight and operand as they are multiplied, and whether the weight is split."""
        narrow, rounded = unwidened(operand), unwidened(weight)
        if self._method(narrow) is Arithmetic.HALF:
            if rounded.dtype == narrow.dtype:
                is_cast = isinstance(rounded, Apply) and rounded.name == "cast" and rounded.operands[0].dtype == FLOAT32
                return rounded.operands[0] if is_cast else weight, narrow, False
            if is_bfloat16(narrow.dtype) and self.chain.precision != "highest":
                return weight, narrow, True
        return weight, operand, False

    def _column_values(self) -> Iterator[Expression]:
        """Yield the largest parts of the terms that read memory, and are the same all down a column."""
        written, pending, seen = {access.buffer for access in self.kernel.writes}, self.general.roots[::-1], set()
        while pending:
            if (x := pending.pop()) in seen or isinstance(x, Dot) or self.column not in x.variables:
                continue
            seen.add(x)
            read = {access.buffer for access in accesses([x])}
            if self.row in x.variables or not read.isdisjoint(written):
                pending += x.children
            elif read:
                yield x

    def _candidates(self) -> list[ChainTiles]:
        operands = [*[dot.operands[0] for dot in self.dots], *[operand for _, operand, _ in self._operands]]
        is_half_alone = all(self._method(operand) is Arithmetic.HALF for operand in operands)
        tiles = WARPGROUP_TILES if is_half_alone and self._target.warpgroups else WARP_TILES

        def is_too_tall(each: ChainTiles) -> bool:
            rows = self.row.extent
            return each.rows > 64 and (
                volume(self.batch) * ceil_divide(rows, each.rows) < self._target.multiprocessors
                or 4 * round_up(rows, each.rows) > 5 * round_up(rows, 64)
            )

        return [each for each in tiles if not is_too_tall(each)]

    def arrange(self, tiles: ChainTiles) -> Self:
        """Lay out the operands for these tiles. Products that read the same elements share a panel."""
        self.tiles = tiles
        self.row_tile = tile_counter(self.row.extent, tiles.rows)
        self.column_tile = tile_counter(self.column.extent, tiles.columns)
        widths: dict[int, Variable] = {}
        panels: dict[tuple[Expression, Variable, Variable], Panel] = {}
        sides = {self.row: (self.row_tile, tiles.rows), self.column: (self.column_tile, tiles.columns)}

        def panel(value: Expression, axis: Variable, width: Variable) -> Panel:
            common = widths.setdefault(width.extent, width)
            value = widened(value) if self._method(value) is Arithmetic.FMA else value
            key = Rewriter({width: Index.of(common)})(value), axis, common
            return panels.setdefault(key, Panel(*key, *sides[axis], self._aligned))

        self.firsts = []
        for dot in self.dots:
            is_swapped = self.row not in dot.operands[0].variables
            ours, theirs = dot.operands[:: -1 if is_swapped else 1]
            rows, columns = panel(ours, self.row, dot.depth), panel(theirs, self.column, dot.depth)
            self.firsts.append(FirstProduct(self._method(ours), rows, columns, is_swapped))
        self.seconds = [
            SecondProduct(self._method(operand), panel(operand, self.column, feature), is_split)
            for _, operand, is_split in self._operands
            if (feature := self.chain.feature)
        ]
        self.resident = [each for (_, axis, _), each in panels.items() if axis is self.row]
        self.streamed = [each for each in panels.values() if each not in self.resident]
        self.scaled = {each for (value, _, _), each in panels.items() if self._method(value) is Arithmetic.SPLIT}
        return self

    def _registers(self) -> int:
        """Estimate the registers that a thread needs for its tiles and sums."""
        tiles = self.tiles

        def words(product: FirstProduct | SecondProduct) -> int:
            return 2 if product.columns.dtype.itemsize == 8 else 1

        methods = {product.method for product in self.firsts} | {product.method for product in self.seconds}
        registers = sum(words(product) * product.columns.width // 2 for product in self.seconds)
        registers *= 1 + (Arithmetic.FMA in methods)
        registers += sum(words(product) * tiles.columns // 2 for product in self.firsts)
        registers += sum(tiles.columns // 4 * product.splits_weights for product in self.seconds)
        registers += (tiles.columns + 32) * bool(methods & {Arithmetic.SPLIT, Arithmetic.FMA})
        registers += 24 * (Arithmetic.SPLIT in methods and len(self.seconds) > 1)  # for the parts of further weights
        if tiles.holds_rows:
            registers += sum(product.rows.width // 4 for product in self.firsts if product.method is Arithmetic.HALF)
        return registers * tiles.slabs

    def _shared_bytes(self) -> int:
        resident, streamed = (
            sum(p.elements * p.dtype.itemsize for p in each) for each in (self.resident, self.streamed)
        )
        return resident + self.tiles.stages * (streamed + self.tiles.columns * 8 * len(self.column_values))
