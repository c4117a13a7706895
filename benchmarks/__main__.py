"""Run the benchmarks on this machine's default device, and write tables and plots."""

import argparse
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

# The `studies` suite starts processes that need the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from matplotlib.figure import Figure

from . import angd_theory, control, cost_claim, diffrax_comparison, simulation, spectra, studies, theory
from .optimiser import comparison, safety, speed
from .timing import Row

# Each suite takes the value of `--short`, and yields the rows of its table.
SUITES: dict[str, Callable[[bool], Iterator[Row]]] = {
    "angd": simulation.benchmark_angd,
    "many_angd_runs": simulation.benchmark_many_angd_runs,
    "reduced": simulation.benchmark_reduced_method,
    "batches": simulation.benchmark_batches,
    "sizes": simulation.benchmark_sizes,
    "accelerator": simulation.benchmark_accelerator,
    "options": simulation.benchmark_options,
    "training": simulation.benchmark_training,
    "cost": cost_claim.benchmark_cost_scaling,
    "time_to_learn": cost_claim.benchmark_time_to_learn,
    "theory": theory.benchmark_solves_against_scipy,
    "other_solves": theory.benchmark_other_solves,
    "gradients": theory.benchmark_gradients,
    "diffrax": diffrax_comparison.benchmark_against_diffrax,
    "angd_solves": angd_theory.benchmark_angd_solves,
    "angd_accuracy": angd_theory.benchmark_angd_accuracy,
    "angd_tuning": angd_theory.benchmark_angd_tuning,
    "power_law": spectra.benchmark_power_law,
    "band_solves": spectra.benchmark_band_solves,
    "band_runs": spectra.benchmark_band_runs,
    "activations": control.benchmark_activations,
    "knots": control.benchmark_knots,
    "joint_schedules": control.benchmark_joint_schedules,
    "panel": safety.benchmark_dataset_stability,
    "poisson": safety.benchmark_poisson_problem,
    "optimisers": comparison.benchmark_datasets,
    "stream": comparison.benchmark_stream,
    "digits": comparison.benchmark_digits,
    "optimiser_steps": speed.benchmark_optimiser_steps,
    "studies": studies.benchmark_studies,
}
_LABEL_COLUMNS = ("job", "baseline", "rule", "K", "N", "runs", "times", "dtype")


def describe_platform() -> str:
    """Return the processor, JAX's devices and the versions of the main packages."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    processor = next(
        (line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine()
    )
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("angd-jax", "jax", "diffrax", "numpy", "scipy")
    )
    device = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    host = f"{processor}, {os.cpu_count()} cores"
    return f"{host}; JAX on {device}; Python {platform.python_version()}, {versions}"


def format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"


def format_line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(format_cell, cells))} |"


def format_row(row: Row, previous_row: Row | None) -> list[str]:
    """Return the Markdown lines for `row`. It starts a new table unless `previous_row` has its columns."""
    values = format_line(row.values())
    if previous_row is not None and list(row) == list(previous_row):
        return [values]
    return ["", format_line(row), format_line(["---"] * len(row)), values]


def save_plot(suite_name: str, rows: list[Row], path: Path) -> None:
    """Plot the `cost` suite, or any table with a "speed-up" column. Other suites have no plot."""
    figure = Figure(figsize=(8, max(4, len(rows) / 3)), layout="constrained")
    ax = figure.subplots()
    if suite_name == "cost":
        cost_claim.plot_cost_scaling(ax, rows)
    elif rows and "speed-up" in rows[0]:
        labels = [
            ", ".join(
                f"{column} {value}".removeprefix("job ")
                for column, value in row.items()
                if column in _LABEL_COLUMNS
            )
            for row in rows
        ]
        ax.bar_label(ax.barh(labels, [row["speed-up"] for row in rows], log=True), fmt="%.3g")
        ax.axvline(1, color="k")
        ax.set(xlabel="speed-up over the baseline", xlim=(0.3, None), ylim=(len(rows), -1))
    else:
        return
    figure.suptitle(describe_platform(), fontsize="x-small")
    figure.savefig(path, dpi=120)


def run_suite(name: str, short: bool, output_directory: Path) -> None:
    """Print each row of a suite once it is measured, then save the table and any plot."""
    print(f"\n## {name}")
    rows: list[Row] = []
    lines = [describe_platform()]
    for row in SUITES[name](short):
        new_lines = format_row(row, rows[-1] if rows else None)
        print(*new_lines, sep="\n", flush=True)
        rows.append(row)
        lines += new_lines
    stem = f"{name}-short" if short else name
    (output_directory / f"{stem}.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
    save_plot(name, rows, output_directory / f"{stem}.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--short", action="store_true", help="fewer and smaller cases")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    options = parser.parse_args()
    if unknown_names := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown_names)}")
    options.out.mkdir(parents=True, exist_ok=True)
    print(describe_platform())
    for name in options.suites or SUITES:
        run_suite(name, options.short, options.out)


main()
