"""numpy's functions and methods, with numpy's meanings, computed in needle's ops.

proxy.py has the arrays. ufuncs.py, shapes.py, reductions.py and products.py are the tables, which
dispatch.py and methods.py connect to numpy's protocols and to the arrays' methods. results.py has
what `jit` and the transforms return for an array.
"""

from needle.numpy_adapter import methods as methods
