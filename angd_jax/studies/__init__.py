"""Studies that call the solver or the simulator many times: `tune`, `sweep` and `verify`."""
