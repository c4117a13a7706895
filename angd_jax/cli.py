"""The `angd-jax` command line interface."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .figures import FIGURES

_INTERRUPTED_EXIT_CODE = 130  # The shell's convention: 128 + SIGINT.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (by default, those of the process), and return its exit code."""
    parser, reproduce_parser = _create_parsers()
    options = parser.parse_args(arguments)

    # Check that the directory is writable first, because a figure can take minutes.
    output_directory = options.out.expanduser()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output_directory).close()
    except OSError as error:
        reproduce_parser.error(f"--out must be a writable directory: {error}")
    try:
        for name in FIGURES if options.figure == "all" else [options.figure]:
            # The suffix prevents a quick figure from overwriting the full one.
            file_stem = f"{name}-quick" if options.quick else name
            image_path, *table_paths = FIGURES[name](options.quick).save_files(output_directory, file_stem)
            print(f"Wrote {image_path} and {len(table_paths)} CSV file(s) with its data", flush=True)
    except KeyboardInterrupt:
        print("Interrupted", file=sys.stderr)
        return _INTERRUPTED_EXIT_CODE
    return 0


def _create_parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Return the parser of the command, and that of its subcommand `reproduce`."""
    parser = argparse.ArgumentParser(
        prog="angd-jax", description="On-line learning, in theory and simulation."
    )
    figure_list = "\n".join(f"  {name:<13}{function.__doc__}" for name, function in FIGURES.items())
    reproduce_parser = parser.add_subparsers(dest="command", required=True).add_parser(
        "reproduce",
        help="draw the papers' figures",
        description="Write each figure as a PNG image, and its data as CSV files.",
        epilog=f"figures:\n{figure_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    reproduce_parser.add_argument(
        "figure", nargs="?", default="all", choices=["all", *FIGURES], metavar="FIGURE", help="default: all"
    )
    reproduce_parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    reproduce_parser.add_argument(
        "--quick", action="store_true", help="a short version, with small N and fewer curves"
    )
    return parser, reproduce_parser
