"""The layers and losses, each beside its function.

Most subclass needle's, and add PyTorch's Module, arguments, initialization and layouts.
"""
