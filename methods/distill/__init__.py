"""Distillation: a student learns to answer as a teacher does."""
