"""An optimizing compiler for lists of kernel calls. Its passes change no bit of any result."""

from needle.fusion.composite import Composite, ElementwiseComposite, planned_gradient
from needle.fusion.plans import planned

__all__ = ["Composite", "ElementwiseComposite", "planned", "planned_gradient"]
