"""Masked-LM pre-training."""
