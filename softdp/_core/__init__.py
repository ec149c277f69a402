"""This folder holds what every layer needs: array helpers, checks, statuses and loops."""
