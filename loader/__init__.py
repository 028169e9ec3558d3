"""The checkpoint format, model sources and storage tiers."""
