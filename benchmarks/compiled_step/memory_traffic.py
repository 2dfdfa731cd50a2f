"""The bytes that one compiled instruction reads and writes in a device's memory."""

from meshwright.planner.compiled.hlo import Computation, Instruction, Module

# These only name or pass on a buffer.
_FREE = {"after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_READS_A_PART = {"dynamic-slice", "gather", "slice"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}
"""With the operand that is written into the first one."""


def moved_bytes(instruction: Instruction, within: Computation, module: Module) -> float:
    if instruction.opcode in _FREE or instruction.opcode.endswith("-done"):
        return 0
    if instruction.opcode == "fusion":
        (fused,) = module.called(instruction, "calls")
        read = sum(_read(each, fused) for each in fused if each.opcode == "parameter")
        return read + _written(fused.instructions[fused.root], fused)
    operands = (within.instructions[name] for name in instruction.operands)
    return sum(_read_by(instruction, operand) for operand in operands) + _written(instruction, within)


def _size(instruction: Instruction) -> float:
    return sum(shape.bytes for shape in instruction.shapes)


def _read(value: Instruction, within: Computation) -> float:
    readers = [each for each in within if value.name in each.operands]
    parts = (_read(each, within) if each.opcode == "bitcast" else _read_by(each, value) for each in readers)
    return min(sum(parts), _size(value)) if readers else _size(value)


def _read_by(reader: Instruction, value: Instruction) -> float:
    if reader.operands[0] == value.name and reader.opcode in _READS_A_PART:
        return _size(reader)
    return 0 if reader.operands[0] == value.name and reader.opcode in _WRITES_A_PART else _size(value)


def _written(result: Instruction, within: Computation) -> float:
    operands = [within.instructions[name] for name in result.operands]
    if result.opcode in ("tuple", "bitcast"):
        return sum(_written(operand, within) for operand in operands)
    return _size(operands[_WRITES_A_PART[result.opcode]] if result.opcode in _WRITES_A_PART else result)
