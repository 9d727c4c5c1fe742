"""Pipelines of sources, functions and models, built on the engine's public names alone."""
