"""Conversion of results and their settings to and from stored data."""
