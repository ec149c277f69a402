"""This folder adapts the work to the device: its profile, its kernels, and blocks of lanes."""
