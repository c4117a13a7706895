"""Reference implementations, test problems and scores. The benchmarks import them too."""
