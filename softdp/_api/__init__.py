"""The public functions in this folder check their arguments, and then make one call down."""
