"""Continuation solves a few lanes of a sweep, predicts the rest, and certifies every lane.

A prediction is only a start: the ordinary loop certifies it, or corrects it. The two orders of work
here differ in what they spare. `halving` spares backups, and `turns` spares round trips.
"""
