"""How jobs run: the choice of device, chunks with progress and interruption, and parallel members."""
