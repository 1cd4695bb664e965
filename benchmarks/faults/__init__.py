"""Known faults put into working models, to score `check` and `fix`: python -m benchmarks.faults --help"""
