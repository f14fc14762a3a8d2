"""Time jax_sgmm beside its peers. Every result is checked before it is timed."""

import argparse
import datetime
import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
import time
import warnings
from pathlib import Path

import jax

import jax_sgmm
from benchmarks import results, sections, trace
from benchmarks.measure import Entry, Timing, measure
from benchmarks.sections import Table

DEFAULT_PEERS = {
    "sonicmoe": "sonicmoe",
    "sglang": "sglang",
    "humming": "humming",
    "deepgemm": "deep_gemm",
    "torch-fp8": "torch",
    "torch-bf16": "torch",
    "tokamax": "tokamax",
}
SLOW_PEERS = ("lax",)
PACKAGES = (
    "jax",
    "torch",
    "sonic-moe",
    "sglang",
    "humming-kernels",
    "sgl-deep-gemm",
    "deep-gemm",
    "tokamax",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(sections.NAMES)} (default: all)")
    add(
        "--peers",
        nargs="*",
        choices=[*DEFAULT_PEERS, *SLOW_PEERS],
        help="default: on a GPU, all that are installed, but lax",
    )
    add("--only", metavar="NAME", default="", help="only rows whose label contains this")
    add("--shrink", type=int, default=1, metavar="N", help="divide every dimension, 64 for a CPU")
    add("--json", type=Path, help="save the run, for `python -m benchmarks.page`")
    add("--note", action="append", default=[], help="a line for the method on that page")
    add("--profile", nargs="+", default=[], choices=trace.STEPS, help="list a step's GPU kernels")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections.NAMES):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(sections.NAMES)}")
    if arguments.shrink < 1:
        parser.error(f"--shrink must be at least 1, not {arguments.shrink}")
    if not arguments.sections and not arguments.profile:
        arguments.sections = sections.NAMES
    return arguments


def installed_peers() -> list[str]:
    if jax.default_backend() != "gpu":
        return []
    found = [peer for peer, module in DEFAULT_PEERS.items() if importlib.util.find_spec(module)]
    for peer in sorted(DEFAULT_PEERS.keys() - found):
        print(f"Skipping {peer}, since {DEFAULT_PEERS[peer]} is not installed", flush=True)
    return found


def choose_tables(arguments: argparse.Namespace) -> list[Table]:
    peers = [None, *(installed_peers() if arguments.peers is None else arguments.peers)]
    source, tables = sections.Sections(arguments.shrink), []
    for table in (table for name in arguments.sections for table in getattr(source, name)()):
        rows = [
            row._replace(others={n: e for n, e in row.others.items() if e.contender.peer in peers})
            for row in table.rows
            if arguments.only in row.label
        ]
        if rows:
            tables.append(table._replace(rows=rows))
    return tables


def entries_of(table: Table) -> list[Entry]:
    return [entry for row in table.rows for entry in (row.ours, *row.others.values())]


def describe(entry: Entry, timing: Timing) -> str:
    what = f"{entry.problem.job}, {entry.problem.workload.name}: {entry.name}"
    if timing.failure:
        return f"{what} FAILED: {timing.failure[:600]}"
    return f"{what:<72}{results.microseconds(timing.seconds):>8} us, error {timing.error:.3f}"


def run(tables: list[Table], arguments: argparse.Namespace) -> int:
    """Measure, printing each table as soon as it is complete. Returns the count of failures."""
    entries = list(dict.fromkeys(entry for table in tables for entry in entries_of(table)))
    print(f"Compiling {len(entries)} contenders for {jax.devices()[0].device_kind}", flush=True)
    start, record, timings, filled = time.monotonic(), describe_run(arguments.note), {}, {}
    for entry, timing in measure(entries):
        timings[entry] = timing
        print(f"[{time.monotonic() - start:3.0f} s] {describe(entry, timing)}", flush=True)
        for index, table in enumerate(tables):
            if index not in filled and all(member in timings for member in entries_of(table)):
                filled[index] = results.fill(table, timings)
                print(f"\n{table.title}\n{results.markdown(filled[index])}\n", flush=True)
                record["tables"] = [filled[done] for done in sorted(filled)]
                if arguments.json:
                    arguments.json.write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(results.summary(record["tables"]), flush=True)
    return sum(timing.failure is not None for timing in timings.values())


def describe_run(notes: list[str]) -> results.Json:
    found = (d for name in PACKAGES for d in importlib.metadata.distributions(name=name))
    options = sys.argv[1:]
    for flag in ("--json", "--note"):
        while flag in options:
            del options[options.index(flag) : options.index(flag) + 2]
    return {
        "command": shlex.join(["python", "-m", "benchmarks", *options]),
        "date": datetime.date.today().isoformat(),
        "device": jax.devices()[0].device_kind,
        "versions": {package.name: package.version for package in found},
        "notes": notes,
    }


def main() -> None:
    arguments = parse_arguments()
    # JAX never hands memory back, and PyTorch needs the rest of the device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.65")
    # Inductor's pool of compilers takes longer to start than two small kernels take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    warnings.simplefilter("error", jax_sgmm.FallbackWarning)
    if arguments.profile and jax.default_backend() != "gpu":
        sys.exit("--profile lists GPU kernels, but JAX found no GPU.")
    tables = choose_tables(arguments)
    if arguments.sections and not tables:
        sys.exit(f"No row of these sections has {arguments.only!r} in its label.")
    failures = run(tables, arguments) if tables else 0
    for name in arguments.profile:
        print(f"\n{trace.kernel_table(name, arguments.shrink)}", flush=True)
    if failures:
        sys.exit(f"{failures} contenders FAILED; their errors are above.")


if __name__ == "__main__":
    main()
