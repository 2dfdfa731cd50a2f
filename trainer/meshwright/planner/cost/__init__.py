"""The time and memory that a layout of a graph takes."""
