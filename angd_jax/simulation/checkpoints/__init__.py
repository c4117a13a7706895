"""Checkpoints, from which an interrupted simulation resumes. docs/simulation.md describes the format."""
