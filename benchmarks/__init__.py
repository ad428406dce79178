"""Benchmarks digitlab against published recipes, in one run on one machine. See docs/performance.md."""
