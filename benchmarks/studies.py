"""Whole jobs in a new process, import and compilation included."""

import json
import subprocess
import sys
from collections.abc import Iterator

from .timing import Row

_PROGRAM_TEMPLATE = """
import json, time
start_time = time.perf_counter()
import numpy as np, angd_jax as aj
paper_task = aj.Committee.from_angle(np.pi / 2, n=200)
noisy_task = aj.Committee.from_angle(np.pi / 2, noise=0.01)
one_unit_task = aj.Committee([[1.21]], [[1.1]], [[1]])
angd = aj.ANGD(0.01, 0.1)
bounds = dict(eta=(1e-3, 1), rho=(1e-2, 2))
grid = dict(eta=np.geomspace(0.02, 1, 32), rho=np.geomspace(0.02, 1.5, 32))
def run_job():
    {statement}
run_job()
cold_seconds = time.perf_counter() - start_time
from benchmarks.timing import measure_peak_megabytes, time_call
print(json.dumps([cold_seconds, time_call(run_job)[0], measure_peak_megabytes(run_job)]))
"""
_JOBS = {
    "first SGD solve": "aj.solve(paper_task, aj.SGD(1), np.linspace(0, 600, 121))",
    "first ANGD solve": "aj.solve(paper_task, angd, np.linspace(0, 600, 121))",
    "32 × 32 ANGD sweep": "aj.sweep(paper_task, angd, [40], over=grid)",
    "tune SGD, one unit": "aj.tune(one_unit_task, aj.SGD(1), 30, over=dict(eta=(0.1, 10)))",
    "tune ANGD's η and ρ": "aj.tune(paper_task, angd, 40, over=bounds)",
    "the same for 8 runs at N = 100": "aj.tune(paper_task, angd, 40, over=bounds, n=100, key=0)",
    "tune 12 knots of SGD": "aj.tune(noisy_task, aj.SGD(0.4), 300, over=dict(eta=(1e-3, 3)), knots=12)",
    "tune 12 knots of NGD": "aj.tune(noisy_task, aj.NGD(0.05), 2000, over=dict(eta=(1e-4, 1)), knots=12)",
    "the demo": "from angd_jax.figures import FIGURES; FIGURES['demo'](False)",
}


def benchmark_studies(short: bool) -> Iterator[Row]:
    """Time each job's first and second call in its own process, and measure the memory of a third."""
    for job, statement in list(_JOBS.items())[: 3 if short else None]:
        program = _PROGRAM_TEMPLATE.format(statement=statement)
        process = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
        cold_seconds, warm_seconds, peak_megabytes = json.loads(process.stdout)
        yield {"job": job, "cold s": cold_seconds, "warm s": warm_seconds, "peak MB": peak_megabytes}
