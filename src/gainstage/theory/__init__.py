"""The mathematics of initialisation, in NumPy."""
