"""Configuration, stored state and pure decisions. Nothing here imports Ray or torch."""
