"""Finds the quickest layout that fits."""
