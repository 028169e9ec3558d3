"""The `embermesh` command."""
