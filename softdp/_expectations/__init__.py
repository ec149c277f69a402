"""This folder holds one file for each way to value a row of outcomes, such as by its mean."""
