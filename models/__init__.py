"""Loading, adapters, quantisation and prefix sharing."""
