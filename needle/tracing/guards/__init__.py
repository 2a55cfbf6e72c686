"""Guards: the conditions on Python's state under which a recording may be replayed."""
