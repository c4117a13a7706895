"""A Matplotlib figure with the data that it shows, saved as PNG and CSV files."""

from pathlib import Path
from typing import Any

import xarray
from matplotlib.figure import Figure

from ..curve import Curve
from ..plotting import plot


class FigureOutput:
    """A grid of panels that share a y axis, and a named table for each set of data drawn on them.

    `axes` lists the panels in row-major order. `panel_width` is in inches.
    """

    def __init__(self, row_count: int = 1, column_count: int = 1, panel_width: float = 4.4) -> None:
        self.figure = Figure(figsize=(panel_width * column_count, 3.8 * row_count), layout="constrained")
        self.axes = self.figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
        self.tables: dict[str, xarray.Dataset] = {}

    def add_curves(
        self, panel_index: int, table_name: str, data: Curve | xarray.Dataset, label: str = "", **style: Any
    ) -> None:
        """Draw `data` on one panel, and store it as the table `table_name`. `style` is passed to `plot`."""
        self.tables[table_name] = data.to_xarray() if isinstance(data, Curve) else data
        plot({label: data} if label else data, ax=self.axes[panel_index], **style)

    def save_files(self, output_directory: Path, file_stem: str) -> list[Path]:
        """Write the PNG image and a CSV file of ε_g for each table. Return their paths, the image's first."""
        paths = [output_directory / f"{file_stem}.png"]
        self.figure.savefig(paths[0], dpi=130)
        for table_name, data in self.tables.items():
            table_path = output_directory / f"{file_stem}-{table_name}.csv"
            data["eps_g"].to_dataframe().to_csv(table_path)
            paths.append(table_path)
        return paths
