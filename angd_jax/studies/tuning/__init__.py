"""Minimisation of the final error over fields of a rule or a task. The entry point is in `tune.py`."""
