"""The layers from which every family's decoder is built."""
