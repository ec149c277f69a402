"""This folder holds the model, its validation, given policies, and the results of solving it."""
