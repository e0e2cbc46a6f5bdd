"""Optimizers that PyTorch lacks. relora/optim.py chooses among them."""
