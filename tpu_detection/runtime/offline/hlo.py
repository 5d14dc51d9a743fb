"""Read the text of a compiled HLO module, as far as costing it needs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    results: tuple[Array, ...]
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.arguments)

    @property
    def result_bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def estimated_cycles(self) -> int | None:
        match = re.search(r'"estimated_cycles":"(\d+)"', self.attributes)
        return int(match[1]) if match else None

    def text(self, key: str) -> str:
        """Return an attribute such as op_name="..." or body=%... without its quotes or %, or "" if it is absent."""
        match = re.search(rf'\b{key}=(?:"([^"]*)"|%?([^\s,]+))', self.attributes)
        return (match[1] or match[2] or "") if match else ""

    def numbers(self, key: str) -> list[int]:
        """Return the integers of an attribute such as dimensions={0,1}."""
        match = re.search(rf"\b{key}=\{{([\d,]*)\}}", self.attributes)
        return _integers(match[1]) if match else []


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Module:
    entry: Computation
    computations: dict[str, Computation]

    def fused(self, instruction: Instruction, owner: Computation) -> Iterator[tuple[Instruction, Computation]]:
        """Yield the instruction and all that are fused into it, each with the computation that holds its operands."""
        yield instruction, owner
        if instruction.opcode == "fusion":
            body = self.computations[instruction.text("calls")]
            for inner in body.values():
                yield from self.fused(inner, body)


def parse_module(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry: Computation = {}
    current: Computation = {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = computations[header[2]] = {}
            entry = current if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            name, result, opcode, arguments, attributes = match.groups()
            current[name] = Instruction(name, opcode, _arrays(result), arguments, attributes or "")
        elif re.match(r"\s+(ROOT )?%", line):
            raise ValueError(f"Cannot read this HLO instruction, so it would go uncounted: {line[:200]}")
    return Module(entry, computations)


def _arrays(text: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, tuple(_integers(sizes)), math.prod(_integers(sizes)) * int(bits or 8) // 8)
        for dtype, bits, sizes in _ARRAY.findall(text)
    )


def _integers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]
