"""Thin Ray actors around the plain objects that do the work."""
