"""Readers, row formats, splits and chat rendering."""
