"""This folder holds the Bellman operator, the one driver, and its methods and criteria."""
