"""This folder holds one file for each regulariser, which turns action values into a value."""
