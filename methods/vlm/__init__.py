"""Image+text SFT."""
