"""Tools that check gradients, find NaNs, draw graphs and time kernels."""

from needle.debug.anomalies import detect_anomaly, explain
from needle.debug.drawing import draw
from needle.debug.gradient_check import gradcheck
from needle.debug.profiler import profile

__all__ = ["detect_anomaly", "draw", "explain", "gradcheck", "profile"]
