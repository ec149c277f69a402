"""A criterion says what is optimised, and judges from each backup whether a lane is done."""
