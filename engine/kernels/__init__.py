"""One CPU and one GPU implementation of each kernel, behind the signatures in `interface`."""
