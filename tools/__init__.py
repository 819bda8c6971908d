"""Tools for developers of gensweep. They are not part of the wheel."""
