"""Example recipes with their data."""
