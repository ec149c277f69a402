"""This folder builds models from arrays, environments and events."""
