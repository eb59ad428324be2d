"""What all trainers share: micro-batches, checkpoints and tracking."""
