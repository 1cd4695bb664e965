"""What each part of a graph is for, learned from data flow alone."""

from gainstage.anatomy.attention import Attention
from gainstage.anatomy.flow import UNIT, Flow, Moments
from gainstage.anatomy.layers import Layer, Weight
from gainstage.anatomy.outlets import Outlet, criterion_of
from gainstage.anatomy.residuals import Residual, Stream
from gainstage.anatomy.uses import Use
from gainstage.anatomy.whole import Anatomy

__all__ = [
    "UNIT",
    "Anatomy",
    "Attention",
    "Flow",
    "Layer",
    "Moments",
    "Outlet",
    "Residual",
    "Stream",
    "Use",
    "Weight",
    "criterion_of",
]
