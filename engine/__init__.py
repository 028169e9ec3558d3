"""Inference on one device: scheduling, memory, models and kernels."""
