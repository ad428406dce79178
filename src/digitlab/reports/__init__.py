"""Report figures (matplotlib) and CSV tables, written to an output directory."""
