"""Schedules: parameters of rules, tasks and inputs that are functions of the time α."""

from ..float64_mode import enable_float64

enable_float64()
