"""The same program in another process or on a Ray cluster, behind the same protocol."""
