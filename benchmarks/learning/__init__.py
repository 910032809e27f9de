"""Held-out loss against wall time and tokens, on real text. Run with `python -m benchmarks.learning`."""
