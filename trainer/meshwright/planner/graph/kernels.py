"""Reads a kernel's declaration, since the planner cannot follow its insides."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from meshwright.ops.kernel import Pass
from meshwright.planner.graph.nodes import Kind, Signature
from meshwright.planner.graph.primitives import shapes_of


def declared_signature(eqn: JaxprEqn) -> Signature:
    """Of a `fused` equation. A dimension's label is its letter's index in `Kernel.splits`."""
    declared: Pass = eqn.params["declared"]
    kernel, chosen = declared.kernel, declared.implementation
    labels = {letter: label for label, letter in enumerate(kernel.splits)}
    # The first operand that has a letter gives its length. So attention's heads are the queries' heads.
    letters, dimensions = "".join(declared.operands), sum(shapes_of(eqn.invars), ())
    lengths = [dimensions[letters.index(letter)] for letter in kernel.splits]

    def scratch(ways: Sequence[int]) -> float:
        return declared.scratch(kernel, *(length / way for length, way in zip(lengths, ways, strict=True)))

    operands = [tuple(map(labels.get, each)) for each in declared.operands]
    results = [tuple(map(labels.get, each)) for each in declared.results]
    flops = chosen.flops(kernel, *lengths) * declared.work
    return Signature(
        operands, results, Kind.HEAVY, flops, chosen.efficiency, scratch, declared.sums, declared.uneven
    )
