"""Transition formats. A new one subclasses `base.Format`; no solver asks which it has."""
