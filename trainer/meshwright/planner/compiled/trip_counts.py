"""Trip counts of compiled loops.

The TPU compiler does not state them, and it passes bounds and steps through the tuples of enclosing loops.
So integer scalars are followed from the entry down.
"""

import re
from dataclasses import dataclass
from typing import Any

from meshwright.planner.compiled.hlo import Computation, Instruction, Module

Value = Any
"""A `_Sum`, a `_Comparison`, a tuple of values, or None for what is not known."""

_COPIES = {"bitcast", "convert", "copy", "copy-done", "copy-start", "opt-barrier", "reshape"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


@dataclass(frozen=True)
class _Sum:
    """The value `number`, plus element `slot` of the loop's state at the start of the trip, if any."""

    number: int
    slot: int | None = None


@dataclass(frozen=True)
class _Comparison:
    direction: str
    left: _Sum
    right: _Sum


class Scalars:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._fixed_slots: dict[str, list[bool]] = {}

    def evaluate(self, computation: Computation, arguments: list[Value]) -> dict[str, Value]:
        """What is known of each instruction, by name."""
        values: dict[str, Value] = {}
        for instruction in computation:
            operands = [values.get(name) for name in instruction.operands]
            values[instruction.name] = self._value(instruction, operands, arguments)
        return values

    def invariants(self, loop: Instruction, start: Value) -> tuple[Value, ...]:
        """The loop's state on any trip and after the last: `start`, with None for what the body changes."""
        if loop.name not in self._fixed_slots:
            slots = tuple(_Sum(0, slot) for slot in range(len(loop.shapes)))
            after = self._result(loop, "body", [slots])
            self._fixed_slots[loop.name] = [_element(after, i) == slot for i, slot in enumerate(slots)]
        fixed = self._fixed_slots[loop.name]
        return tuple(_element(start, slot) if is_fixed else None for slot, is_fixed in enumerate(fixed))

    def trip_count(self, loop: Instruction, start: Value) -> int | None:
        """The trip count, if XLA states it or a counter steps from one constant to another. Else None."""
        if stated := re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?\}', loop.attributes):
            return int(stated[1] or 0)
        state = tuple(value or _Sum(0, slot) for slot, value in enumerate(self.invariants(loop, start)))
        test = self._result(loop, "condition", [state])
        if not isinstance(test, _Comparison) or test.direction not in _MIRRORED:
            return None
        if test.left.slot is None:
            test = _Comparison(_MIRRORED[test.direction], test.right, test.left)
        if (slot := test.left.slot) is None or not _is_constant(test.right):
            return None
        first, after = _element(start, slot), _element(self._result(loop, "body", [state]), slot)
        sign = 1 if test.direction in ("LT", "LE") else -1
        if not (_is_constant(first) and isinstance(after, _Sum) and after.slot == slot):
            return None
        if after.number * sign <= 0:
            return None
        end = test.right.number + sign if test.direction in ("LE", "GE") else test.right.number
        return len(range(first.number + test.left.number, end, after.number))

    def _result(self, instruction: Instruction, key: str, arguments: list[Value]) -> Value:
        (computation,) = self._module.called(instruction, key)
        return self.evaluate(computation, arguments)[computation.root]

    def _value(self, instruction: Instruction, operands: list[Value], arguments: list[Value]) -> Value:
        match instruction.opcode, operands:
            case "parameter", _:
                return _element(tuple(arguments), int(instruction.arguments))
            case "constant", _ if instruction.shapes[0].dtype[0] in "su":
                number = re.fullmatch(r"-?\d+", instruction.arguments)
                return number and _Sum(int(number[0]))
            case "tuple", _:
                return tuple(operands)
            case "get-tuple-element", [whole]:
                return _element(whole, int(instruction.attribute("index")))
            case "add", [_Sum() as left, _Sum() as right] if None in (left.slot, right.slot):
                return _Sum(left.number + right.number, right.slot if left.slot is None else left.slot)
            case "subtract", [_Sum() as left, _Sum(slot=None) as right]:
                return _Sum(left.number - right.number, left.slot)
            case "compare", [_Sum() as left, _Sum() as right]:
                return _Comparison(instruction.attribute("direction"), left, right)
            case "while", [start]:
                return self.invariants(instruction, start)
            case "fusion", _ if any(not shape.sizes for shape in instruction.shapes):
                return self._result(instruction, "calls", operands)
            case opcode, [value] if opcode in _COPIES:
                return value
        return None


def _element(value: Value, index: int) -> Value:
    return value[index] if isinstance(value, tuple) and index < len(value) else None


def _is_constant(value: Value) -> bool:
    return isinstance(value, _Sum) and value.slot is None
