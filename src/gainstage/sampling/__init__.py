"""From decisions to tensors."""
