"""Merging requests into one run, and proving that it changes no answer."""
