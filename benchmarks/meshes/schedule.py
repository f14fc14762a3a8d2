"""The collectives of a compiled program, and the GEMMs that are scheduled while each runs."""

import dataclasses
import math
import re
from collections.abc import Iterator

from benchmarks.meshes.layouts import NODE

_COLLECTIVE = re.compile(
    r"%(\S+) = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(-start)?\("
)


@dataclasses.dataclass
class Collective:
    kind: str
    dtype: str
    size: float  # of one device's result, in bytes
    devices: int
    nodes: int
    is_backward: bool
    gemms: int = 0  # between its start and its end

    @property
    def bytes_sent(self) -> tuple[float, float]:
        """By one device, within its node and to other nodes.

        It sends each of the other devices one share of the array, and in an all-reduce two.
        """
        shares = {"all-reduce": 2, "reduce-scatter": self.devices}.get(self.kind, 1)
        to_each = self.size / self.devices * shares
        if self.kind == "collective-permute":  # whose one receiver may be any of the others
            to_each = self.size / (self.devices - 1)
        in_node = self.devices // self.nodes
        return to_each * (in_node - 1), to_each * (self.devices - in_node)


def _lines_that_always_run(program: str) -> Iterator[str]:
    """In order, what runs when all rows fit: no loop's body, and the first branch of a `cond`."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", program, re.MULTILINE))
    called = r"(?:-start\(.*calls=|false_computation=|branch_computations=\{)%([\w.-]+)"

    def lines_of(name: str) -> Iterator[str]:
        for line in bodies[name].splitlines():
            yield line
            for callee in re.findall(called, line):
                yield from lines_of(callee)

    (entry,) = re.findall(r"^ENTRY %(\S+)", program, re.MULTILINE)
    return lines_of(entry)


def _group(line: str, sizes: dict[str, int]) -> tuple[int, int]:
    """How many devices, and how many nodes, the collective on `line` spans."""
    axes = list(sizes)
    if len(axes) > 1:
        (listed,) = re.findall(r"replica_groups=mesh\[.*?\] \{(.*?)\}", line)
        axes = re.findall(r"'(\w+)'", listed)
    devices = math.prod(sizes[axis] for axis in axes)
    return devices, devices if axes == ["node"] else math.ceil(devices / NODE)


def collectives_of(program: str, sizes: dict[str, int]) -> list[Collective]:
    """Those that run when all rows fit, on a mesh of `sizes`."""
    found, running = [], {}
    for line in _lines_that_always_run(program):
        if match := _COLLECTIVE.search(line):
            name, result, kind, is_async = match.groups()
            arrays = re.findall(r"([a-z]+(\d+)\w*)\[([\d,]*)\]", result)
            if is_async and (kind != "all-reduce" or result.startswith("((")):  # operands first
                arrays = arrays[len(arrays) // 2 :]
            size = sum(
                int(bits) / 8 * math.prod(map(int, re.findall(r"\d+", shape)))
                for _, bits, shape in arrays
            )
            is_backward = "transpose(jvp" in line
            found.append(Collective(kind, arrays[0][0], size, *_group(line, sizes), is_backward))
            if is_async:
                running[name] = found[-1]
        elif match := re.search(r"-done\(%([\w.-]+)", line):
            running.pop(match[1], None)
        elif 'custom_call_target="jax_sgmm_gemm' in line:
            for collective in running.values():
                collective.gemms += 1
    return found
