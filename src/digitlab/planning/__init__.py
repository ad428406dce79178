"""Pure functions from a time limit, a dataset profile and measured throughput to recipes and a plan."""
