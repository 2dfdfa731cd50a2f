"""Parsing the text of a compiled program."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,<=]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


@dataclass(frozen=True)
class Shape:
    dtype: str
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.elements * (int(bits[0]) / 8 if bits else 1)


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    """Its result's arrays, with tuples flattened."""
    arguments: str
    """What stands between the parentheses: operands, a constant's value, or a parameter's number."""
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    def attribute(self, key: str) -> str:
        """`attribute("dimensions")` is "0,1" for `dimensions={0,1}`, and empty if there is no such key."""
        found = re.search(rf", {key}=(?:\{{([^}}]*)\}}|([^,\s]+))", self.attributes)
        return (found[1] or found[2] or "").strip('"') if found else ""


@dataclass(frozen=True)
class Computation:
    name: str
    instructions: Mapping[str, Instruction]
    """Each comes after its operands."""
    root: str

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions.values())

    def operand_shapes(self, instruction: Instruction) -> list[Shape]:
        return [shape for name in instruction.operands for shape in self.instructions[name].shapes]


@dataclass(frozen=True)
class Module:
    computations: Mapping[str, Computation]
    entry: Computation
    devices: int

    def called(self, instruction: Instruction, *keys: str) -> list[Computation]:
        """The computations that these attributes of the instruction name."""
        return [self.computations[name] for key in keys for name in _NAME.findall(instruction.attribute(key))]


def parse(text: str) -> Module:
    """Reads what `compiled.as_text()` gives."""
    bodies: dict[str, dict[str, Instruction]] = {}
    roots: dict[str, str] = {}
    current = entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current, bodies[header[2]] = header[2], {}
            entry = current if header[1] else entry
        elif current and (found := _INSTRUCTION.match(line)):
            is_root, name, result, opcode, rest = found.groups()
            shapes = tuple(Shape(dtype, integers(sizes)) for dtype, sizes in _ARRAY.findall(result))
            bodies[current][name] = Instruction(name, opcode, shapes, *_split_at_closing(rest))
            if is_root:
                roots[current] = name
    if not entry:
        raise ValueError("The text has no ENTRY computation. Pass what `compiled.as_text()` returns.")
    computations = {name: Computation(name, body, roots[name]) for name, body in bodies.items()}
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
    return Module(computations, computations[entry], math.prod(map(int, counts)))


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))


def _split_at_closing(text: str) -> tuple[str, str]:
    depth = 1
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return text[: bracket.start()], text[bracket.end() :]
    return text, ""
