"""Callbacks for Lightning, transformers' Trainer and TensorBoard. Each module imports its own library."""
