"""`plot`, which draws learning curves, schedules, tuning histories and sweeps with Matplotlib."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
lazy import matplotlib.pyplot as plt
lazy import xarray
lazy from matplotlib import colormaps
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LogNorm

from . import checks
from .curve import Curve
from .schedules.schedule import Schedule
from .studies.tuning.tune import Tuned
from .tasks.committee import FLOOR

_SYMBOLS = {"eps_g": r"$\epsilon_g$", "eta": r"$\eta$", "rho": r"$\rho$", "alpha": r"$\alpha$", "n": "$N$"}
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_MARKER_COUNT = 50
_MAX_LABELLED_ENTRIES = 12


class _PlotStyle(NamedTuple):
    """The arguments `color`, `band` and `mathtext` of `plot`."""

    color: Any
    interval: str
    """The shaded interval around simulated runs: "range" or "error"."""
    format_label: Callable[[Any], str]


def plot(
    curves: Any,
    *,
    ax: Axes | None = None,
    show: str = "eps_g",
    color: Any = None,
    band: str = "range",
    mathtext: bool = False,
) -> Axes:
    """Draw learning curves, schedules, tuning histories or sweeps.

    The theory is drawn as a line, and simulations as markers with a shaded interval over the runs. A sweep
    of two numeric fields is a heat map of the final ε_g, and any other sweep is a family of curves. Curves
    are not drawn where ε_g is at its rounding floor.

    Args:
        curves: A `Curve`, a `Schedule`, a `Tuned` or the result of `sweep`, or a list or {label: …} of them.
        ax: The axes to draw on. By default, those of a new figure.
        show: "eps_g", or "Q", "R", "cosine" or "head" to draw those entries of a `Curve` (of its first run).
        color: One Matplotlib colour for all items, instead of one for each.
        band: "range" for the median of the runs and their range, or "error" for their mean ± one standard
            error.
        mathtext: Whether $…$ in a label is rendered as mathematics.

    Returns:
        The Matplotlib axes.

    Raises:
        TypeError: If `curves` is empty or has an item of another type.
        ValueError: If a `Curve` is batched by `vmap`, or a sweep has neither an `alpha` dimension nor two
            numeric ones.

    Examples:
        >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 5, 10])
        >>> ax = aj.plot({"SGD": curve})
        >>> len(ax.lines), ax.get_yscale()
        (1, 'log')
    """
    checks.require_choice("show", show, "eps_g", "Q", "R", "cosine", "head")
    checks.require_choice("band", band, "range", "error")
    style = _PlotStyle(color, band, str if mathtext else _escape_label)
    if isinstance(curves, Mapping) and not isinstance(curves, xarray.Dataset):
        items = [(style.format_label(label), item) for label, item in curves.items()]
    else:
        items = [(None, item) for item in (curves if isinstance(curves, list | tuple) else [curves])]
    valid_types = (Curve, Schedule, Tuned, xarray.Dataset, xarray.DataArray) if show == "eps_g" else Curve
    if not items or not all(isinstance(item, valid_types) for _, item in items):
        expected = "a Curve, a Schedule, a Tuned or a sweep" if show == "eps_g" else f"a Curve to show {show}"
        raise TypeError(f"curves must be {expected}, or a list or dict of them; got {curves!r}")
    if ax is None:
        _, ax = plt.subplots(layout="constrained")

    for label, item in items:
        if isinstance(item, Schedule):
            _draw_schedule(ax, item, label, color)
        elif isinstance(item, Tuned):
            _draw_tuning_history(ax, item, label, color)
        elif isinstance(item, Curve) and show != "eps_g":
            _draw_overlaps(ax, item, show, label)
        elif isinstance(item, Curve):
            if item.alpha.ndim > 1:
                raise ValueError(
                    f"curves has a vmapped Curve, whose alpha has shape {item.alpha.shape}; "
                    "plot one member of it, or use sweep"
                )
            _draw_errors(ax, np.asarray(item.alpha), np.asarray(item.eps_g), item.floor, label, style)
        else:
            _draw_sweep(ax, item["eps_g"] if isinstance(item, xarray.Dataset) else item, label, style)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")
    return ax


def _escape_label(label: Any) -> str:
    """Return `label` as literal text. Matplotlib would parse $…$, and hide a label that starts with _."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _choose_axis_scale(values: Shaped[np.ndarray, "*shape"]) -> str:
    """Return "log" or "linear", whichever spaces the positive `values` more evenly."""
    values = np.unique(values[values > 0])
    if len(values) < 3 or values[-1] < 8 * values[0]:
        return "linear"
    linear_gaps = np.diff(values)
    log_gaps = np.diff(np.log(values))
    return "log" if log_gaps.std() / log_gaps.mean() < linear_gaps.std() / linear_gaps.mean() else "linear"


def _configure_time_axis(ax: Axes, alpha: Shaped[np.ndarray, " times"]) -> None:
    """Label the x axis, and make it logarithmic if the times `alpha` are spaced that way."""
    ax.set_xlabel(_SYMBOLS["alpha"])
    if _choose_axis_scale(alpha) == "log":
        ax.set_xscale("log", nonpositive="mask")


def _create_marker_style(point_count: int) -> dict[str, Any]:
    """Return the `Axes.plot` arguments for simulations: at most `_MAX_MARKER_COUNT` open circles."""
    return {
        "linestyle": "",
        "marker": "o",
        "markersize": 3.5,
        "fillstyle": "none",
        "markevery": -(-point_count // _MAX_MARKER_COUNT),
    }


def _get_error_floor(eps_g: xarray.DataArray) -> float:
    """Return the smallest ε_g that is resolved above rounding error, from a sweep's attributes."""
    return eps_g.attrs.get("floor", FLOOR)


def _mask_below_floor(eps_g: np.ndarray, floor: float) -> np.ndarray:
    """Replace values at or below `floor` with NaN, because rounding errors would look like a plateau."""
    return np.where(eps_g <= floor, np.nan, eps_g)


def _compute_median_over_runs(eps_g: Float[np.ndarray, "*shape"], axis: int) -> Float[np.ndarray, "*reduced"]:
    """Return the median along `axis`, counting a diverged run as infinite. An infinite median is NaN."""
    median = np.median(np.where(np.isnan(eps_g), np.inf, eps_g), axis)
    return np.where(np.isinf(median), np.nan, median)


def _draw_errors(
    ax: Axes,
    alpha: Shaped[np.ndarray, " times"],
    eps_g: Float[np.ndarray, "*runs times"],
    floor: float,
    label: str | None,
    style: _PlotStyle,
) -> None:
    """Draw ε_g against α: a line for one curve, or markers and a shaded interval if it has a run axis."""
    if eps_g.ndim == 1:
        ax.plot(alpha, _mask_below_floor(eps_g, floor), label=label, color=style.color)
    else:
        if style.interval == "range":
            centre = _compute_median_over_runs(eps_g, 0)
            low = np.fmin.reduce(eps_g)
            high = np.fmax.reduce(eps_g)
        else:
            centre = eps_g.mean(0)
            standard_error = eps_g.std(0) / max(len(eps_g) - 1, 1) ** 0.5
            low = centre - standard_error
            high = centre + standard_error
        marker_style = _create_marker_style(len(alpha))
        (line,) = ax.plot(
            alpha, _mask_below_floor(centre, floor), label=label, color=style.color, **marker_style
        )
        low = np.maximum(low, floor)
        high = _mask_below_floor(high, floor)
        ax.fill_between(alpha, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    ax.set(ylabel=_SYMBOLS["eps_g"], yscale="log")
    _configure_time_axis(ax, alpha)


def _draw_overlaps(ax: Axes, curve: Curve, show: str, label: str | None) -> None:
    """Draw each entry of the attribute `show` against α. Only the upper triangle of Q is drawn."""
    alpha = np.asarray(curve.alpha)
    values = np.asarray(getattr(curve, show))
    is_simulation = curve.eps_g.ndim > 1
    if is_simulation:
        values = values[0]
    symbol = {"cosine": r"\cos\theta", "head": "h"}.get(show, show)
    indices = [index for index in np.ndindex(values.shape[1:]) if show != "Q" or index[0] <= index[1]]
    for color_index, index in enumerate(indices):
        entry_label = f"${symbol}_{{{','.join(str(i + 1) for i in index)}}}$"
        if label is not None:
            entry_label += f", {label}"
        if is_simulation:
            line_style = _create_marker_style(len(alpha))
        else:
            line_style = {"linestyle": _LINE_STYLES[index[0] % len(_LINE_STYLES)]}
        ax.plot(
            alpha,
            values[:, *index],
            color=f"C{color_index % 10}",
            label=entry_label if len(indices) <= _MAX_LABELLED_ENTRIES else None,
            **line_style,
        )
    ax.set_ylabel(f"${symbol}$")
    _configure_time_axis(ax, alpha)


def _draw_schedule(ax: Axes, schedule: Schedule, label: str | None, color: Any) -> None:
    """Draw a line through the knots of `schedule`, or one for each entry if its value is a vector."""
    drawstyle = "steps-post" if schedule.interpolation == "step" else "default"
    is_scalar = schedule.values.ndim == 1
    for index, values in enumerate(np.atleast_2d(np.asarray(schedule.values).T)):
        ax.plot(
            schedule.alphas,
            values,
            marker="o" if len(values) <= _MAX_MARKER_COUNT else "",
            drawstyle=drawstyle,
            label=label if is_scalar else ", ".join(filter(None, [label, f"entry {index + 1}"])),
            color=color,
        )
    yscale = "log" if schedule.interpolation == "log" else "linear"
    ax.set(xlabel=_SYMBOLS["alpha"], ylabel="value", yscale=yscale)


def _draw_tuning_history(ax: Axes, tuned: Tuned, label: str | None, color: Any) -> None:
    """Draw the running minimum of the objective against the number of settings evaluated."""
    history = _mask_below_floor(np.asarray(tuned.history), tuned.task.floor if tuned.at_floor else 0)
    ax.plot(history, drawstyle="steps-post", label=label, color=color)
    ax.set(
        xlabel="settings tried",
        ylabel="lowest so far",
        yscale="log" if tuned.history.min() >= 0 else "linear",
    )


def _draw_sweep(ax: Axes, eps_g: xarray.DataArray, label: str | None, style: _PlotStyle) -> None:
    """Draw a heat map if exactly two numeric fields are swept, and otherwise a curve for each grid point."""
    swept_names = [str(name) for name in eps_g.dims if name not in ("run", "alpha")]
    if len(swept_names) == 2 and all(
        eps_g[name].dtype.kind in "iuf" and eps_g[name].size > 1 for name in swept_names
    ):
        _draw_heat_map(ax, eps_g.isel(alpha=-1, missing_dims="ignore"), *swept_names)
        return
    if "alpha" not in eps_g.dims:
        raise ValueError(
            f"curves must have the dimension alpha, or two numeric swept dimensions; got {eps_g.dims}"
        )
    floor = _get_error_floor(eps_g)
    for index in itertools.product(*(range(eps_g.sizes[name]) for name in swept_names)):
        member = eps_g.isel(dict(zip(swept_names, index, strict=True))).transpose(..., "alpha")
        parts = [_format_coordinate(name, member[name].item(), style.format_label) for name in swept_names]
        member_label = ", ".join(parts if label is None else [label, *parts])
        _draw_errors(ax, member["alpha"].values, member.values, floor, member_label or None, style)


def _format_coordinate(name: str, value: Any, format_label: Callable[[Any], str] = _escape_label) -> str:
    """Return the text for one swept value: "name = value" for a number, and otherwise its label alone."""
    if name in ("task", "rule") or isinstance(value, str):
        return format_label(value)
    return f"{_SYMBOLS.get(name, name)} = {value:g}"


def _draw_heat_map(ax: Axes, eps_g: xarray.DataArray, x_name: str, y_name: str) -> None:
    """Draw ε_g, or its median over runs, over the dimensions `x_name` and `y_name`. NaN cells are grey."""
    eps_g = eps_g.sortby([x_name, y_name]).transpose(y_name, x_name, ...)
    floor = _get_error_floor(eps_g)
    values = _compute_median_over_runs(eps_g.values, -1) if "run" in eps_g.dims else eps_g.values
    values = np.maximum(values, floor)
    x_edges, x_scale = _compute_cell_edges(eps_g[x_name].values)
    y_edges, y_scale = _compute_cell_edges(eps_g[y_name].values)
    norm = LogNorm() if np.isfinite(values).any() else LogNorm(floor, 1)
    colormap = colormaps["viridis"].with_extremes(bad="0.85")
    mesh = ax.pcolormesh(x_edges, y_edges, values, norm=norm, cmap=colormap)
    ax.set(
        xscale=x_scale,
        yscale=y_scale,
        xlabel=_SYMBOLS.get(x_name, x_name),
        ylabel=_SYMBOLS.get(y_name, y_name),
    )
    colorbar_label = _SYMBOLS["eps_g"]
    if "alpha" in eps_g.coords:
        colorbar_label += f" at {_format_coordinate('alpha', eps_g['alpha'].item())}"
    ax.figure.colorbar(
        mesh, ax=ax, label=colorbar_label, extend="min" if (values <= floor).any() else "neither"
    )


def _compute_cell_edges(centres: Shaped[np.ndarray, " cells"]) -> tuple[Float[np.ndarray, " edges"], str]:
    """Return the edges midway between the sorted `centres`, and the axis scale on which they are midway."""
    scale = _choose_axis_scale(centres) if (centres > 0).all() else "linear"
    positions = np.log(centres) if scale == "log" else centres.astype(float)
    # Odd reflection extrapolates one more centre at each end.
    padded = np.pad(positions, 1, "reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    return (np.exp(edges) if scale == "log" else edges), scale
