"""Memory and ordered execution on each kind of device."""
