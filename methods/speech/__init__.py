"""Full-duplex speech dialogue."""
