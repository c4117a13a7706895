import os

import pytest

os.environ["MPLBACKEND"] = "Agg"
# Pin each worker to its own cores: thread pools that busy-wait on shared cores are much slower.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(cores) :: workers])
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# Most of the quick tests' time is compilation, which this shortens.
if "QUICK_COMPILE" in os.environ:
    flags = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes"
    flags += " --xla_cpu_parallel_codegen_split_count=1"
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"

import jax  # noqa: E402

jax.config.update("jax_enable_x64", True)  # A test of the optimiser alone would not enable it.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark all but the first slow case of each `validate_later_cases` test as `validation`."""
    seen_functions = set()
    for item in items:
        if item.get_closest_marker("validate_later_cases") and item.get_closest_marker("slow"):
            if item.function in seen_functions:
                item.add_marker(pytest.mark.validation)
            seen_functions.add(item.function)


@pytest.fixture(autouse=True, scope="module")
def clear_compilation_caches():
    """Every compiled kernel is mapped into memory, and Linux allows a process only 65,530 mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """Yield a list to which every XLA compilation appends one event."""
    events = []

    def record_compilation(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)
