"""Learning at finite N."""
