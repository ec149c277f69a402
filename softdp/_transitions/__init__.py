"""This folder holds one file for each format in which transitions can be given."""
