"""Counts FLOPs and bytes in a compiled program's HLO."""
