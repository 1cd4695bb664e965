"""Give any PyTorch network a start from which it trains."""
