"""The optimiser's stability, at the documented rates and above them."""

import itertools
from collections.abc import Iterator

import numpy as np

from tests.oracles import optimiser_problems as problems
from tests.oracles.optimiser_problems import DATASET_LOSSES, PoissonProblem

from ..timing import Row


def _compute_relative_losses(
    method: str, dataset: str, loss: str, batch_size: int | None, seed_count: int
) -> np.ndarray:
    """Return the final loss over that of a constant, for each input scaling, network, dtype and seed."""
    models = (problems.apply_network, problems.apply_relu_network)
    losses = [
        problems.compute_relative_losses(
            dataset, loss, standardised, model, batch_size, dtype, seed_count, method
        )
        for standardised, model, dtype in itertools.product((True, False), models, ("f4", "f8"))
    ]
    return np.hstack(losses)


def benchmark_dataset_stability(short: bool) -> Iterator[Row]:
    """Compare ANGD with Adam at untuned rates. A run learns if it beats the best constant predictor."""
    seed_count = 1 if short else 5
    datasets = list(DATASET_LOSSES.items())[: 2 if short else None]
    for (dataset, loss), batch_size in itertools.product(datasets, problems.DOCUMENTED_RATES):
        # Full batches of the digits with ten outputs would take half an hour, so they regress on the label.
        loss = "squared" if (dataset, batch_size) == ("digits", None) else loss
        angd_losses = _compute_relative_losses("ANGD", dataset, loss, batch_size, seed_count)
        adam_losses = _compute_relative_losses("Adam", dataset, loss, batch_size, seed_count)
        yield {
            "data": dataset,
            "batch": batch_size or "all",
            "runs": len(angd_losses),
            "our worst": angd_losses.max(),
            "Adam's worst": adam_losses.max(),
            "our median": np.median(angd_losses),
            "Adam's median": np.median(adam_losses),
            "only we learn": int(((angd_losses < 1) & ~(adam_losses < 1)).sum()),
            "only Adam learns": int(((adam_losses < 1) & ~(angd_losses < 1)).sum()),
        }


def benchmark_poisson_problem(short: bool) -> Iterator[Row]:
    """Measure the error on `PoissonProblem` over a wide range of rates."""
    for rates in (0.01, 0.01), (0.1, 0.1), (0.3, 0.1), (1.0, 0.1), (3.0, 0.1), (0.3, 0.3):
        errors = [
            PoissonProblem.solve(problems.ANGD_BY_LOSS["squared"], rates, seed)
            for seed in range(1 if short else 5)
        ]
        yield {"rates": rates, "median error": np.median(errors), "worst": np.max(errors)}
