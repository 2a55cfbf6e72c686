"""Turns a list of kernel calls into a faster program with the same bits."""

from needle.fusion.composite import Composite, planned_gradient
from needle.fusion.plans import planned

__all__ = ["Composite", "planned", "planned_gradient"]
