"""KTO, on single answers with a thumbs up or down."""
