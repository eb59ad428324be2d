"""What all scorers share: metrics, generation and the comparison of two models."""
