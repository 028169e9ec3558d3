"""The gateway, the launcher and the command line."""
