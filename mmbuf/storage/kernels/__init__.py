"""The Numba code that moves bytes. One compilation serves every schema.

Only this package reads or writes through raw addresses. A kernel checks each number that comes from
a file or a caller before it forms an address from it, and reports a fault as a status, for Python
to raise.
"""
