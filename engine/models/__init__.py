"""Model families: what each one declares, and how its files become a checkpoint."""
