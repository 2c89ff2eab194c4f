"""`.npy` arrays, alone or in an `.npz`. `np.load` took 46 MB for a member of 45 MB."""

import math
import tokenize
import warnings
import zipfile
from pathlib import Path
from typing import Any

from numpy.lib import format as npy_format

from ...errors import FormatError
from ...fields import trees
from ...fields.schema import MAX_LEAVES
from . import zarr_stores
from .columns import Column, Tree
from .listing import Listing, Workspace, files_in, head
from .pickle_arrays import columns_in
from .pickle_parser import Pickle
from .raw import ByteSource, RawArray, in_file, in_zip

MAGIC = b"\x93NUMPY"
_MOST_MEMBERS = 4 * MAX_LEAVES


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if head(path).startswith(b"PK"):
        return Listing(".npz", members(path))
    if head(path).startswith(MAGIC):
        found = array_in(in_file(path), "")
        if type(found) is not dict:
            found = {path.stem: array_in(in_file(path), path.stem)}
        return Listing(".npy", found)
    if path.is_dir() and (files := files_in(path, ".npy")):
        found = trees.nest(([file.stem], array_in(in_file(file), file.stem)) for file in files)
        return Listing("folder of .npy", found)
    return None


def array_in(container: ByteSource, name: str) -> Any:
    """A column or, for a pickled dict of arrays, a tree of them."""
    with container.open() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote.
        try:
            is_first_version = npy_format.read_magic(file) == (1, 0)
            if is_first_version:
                shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
            else:
                shape, is_fortran, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"{container.name} has no sound .npy header: {error}") from error
        offset = file.tell()
        end = offset + math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and end < (container.size or 0):
            file.seek(end)
            if file.read(len(MAGIC)) == MAGIC:
                raise FormatError(f"{container.name} has several arrays; save each to its own file")
    if not dtype.hasobject:
        return RawArray(name, shape, dtype, container, offset, is_fortran)
    if shape:
        return Column(name, shape)
    return columns_in(Pickle(container, offset).load(), container, name)


def members(path: Path) -> Tree:
    """Of an `.npz`, as a tree in which "obs/pixels" is under "obs"."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is cut off before its list of members")
    with zipfile.ZipFile(path) as archive:
        listed = [member for member in archive.infolist() if not member.is_dir()]
    if any(zarr_stores.is_node(member.filename) for member in listed):
        return {}
    if len(listed) > _MOST_MEMBERS:
        raise FormatError(f"{path} has {len(listed):,} members, too many for one array a field")
    found = []
    for member in listed:
        name = member.filename.removesuffix(".npy")
        is_array = name != member.filename and not name.startswith("__MACOSX/")
        found.append((name, array_in(in_zip(path, member), name) if is_array else Column(name)))
    return trees.nest((name.split("/"), node) for name, node in found)
