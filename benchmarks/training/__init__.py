"""How many steps a network needs from each start. Run `python -m benchmarks.training --help`."""
