"""Reading pickles of arrays and plain containers, without running anything that they name.

NumPy's own constructors are not admitted either: with a forged dtype they take bytes for
pointers. Stand-ins record what the file says, and the arrays are built from that afterwards.
"""

import collections
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from dingen.errors import UserError, cause_of
from dingen.utils.system.memory import check_fits


class _NotDataError(Exception):
    pass


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype("O" if code in ("O4", "O8") else str(code))
        if self.dtype.kind not in "biufSUO":
            raise _NotDataError(f"an array of type {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.content: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        # An array of objects is a list in all but name.
        self.content = data if dtype.dtype.kind == "O" else _from_bytes(data, dtype, shape, "CF"[is_fortran])


def _from_bytes(
    data: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> Any:
    flat = np.frombuffer(_encode(data) if isinstance(data, str) else data, dtype.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _holding(content: Any) -> _Array:
    stand_in = _Array()
    stand_in.content = content
    return stand_in


def _encode(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_ADMITTED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_bytes(data, dtype, (), "C").item(),
    ("numpy.core.numeric", "_frombuffer"): lambda *arguments: _holding(_from_bytes(*arguments)),
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *_: {},
    ("builtins", "list"): list,
    ("builtins", "dict"): dict,
    ("builtins", "set"): set,
    # Protocols 0 to 2 spell bytes in these two ways.
    ("_codecs", "encode"): _encode,
    ("builtins", "bytes"): _encode,
}


# The unpickler in C allocates whatever a damaged length or memo index asks for.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self._file = file

    def _load_frame(self: Any) -> None:
        # Frames only group instructions. Reading straight from the file is quicker.
        self._file.read(8)
        self.read = self._file.read

    def _load_bytearray8(self: Any) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    def _load_build(self: Any) -> None:
        # On an admitted class or function, this instruction would set attributes for good.
        if not isinstance(self.stack[-2], _Array | _Dtype | dict):
            raise _NotDataError("a type or a function")
        self.load_build()

    dispatch = {  # noqa: RUF012
        **pickle._Unpickler.dispatch,
        pickle.BYTEARRAY8[0]: _load_bytearray8,
        pickle.FRAME[0]: _load_frame,
        pickle.BUILD[0]: _load_build,
    }

    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name
        if key not in _ADMITTED:
            raise _NotDataError(f"{module}.{name}")
        return _ADMITTED[key]


def load_data_pickle(path: Path, start: int = 0) -> Any:
    """Return the pickle at byte `start` as dicts, lists, arrays, numbers and text, or raise UserError."""
    try:
        check_fits(path, path.stat().st_size)
        with path.open("rb") as file:
            file.seek(start)
            content = _built(_Unpickler(file).load(), {})
        # A small file can refer to one array any number of times.
        check_fits(path, _expanded_size(content, {}))
        return content
    except UserError:
        raise
    except _NotDataError as error:
        fix = "Save the episodes as NumPy arrays in lists and dicts"
        if str(error).startswith("torch"):
            fix += ", or in DI-engine collect them with data_type='hdf5'"
        raise UserError(
            f"{path} holds {error}, which is not plain data, so it was refused and nothing in it was run. "
            f"{fix}."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {cause_of(error)}. Check the path and its permissions."
        ) from error
    except Exception as error:
        raise UserError(
            f"{path} is empty, cut off or not a pickle ({type(error).__name__}: {error}). Copy it again."
        ) from error


def _expanded_size(value: Any, done: dict[int, int]) -> int:
    if not isinstance(value, dict | list):
        return getattr(value, "nbytes", 8)
    if id(value) not in done:
        items = value.values() if isinstance(value, dict) else value
        done[id(value)] = 8 + sum(_expanded_size(item, done) for item in items)
    return done[id(value)]


def _built(value: Any, done: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | str | bytes | bytearray | np.ndarray):
        return value
    # A container that is referred to many times is built once.
    if id(value) not in done:
        if isinstance(value, _Array):
            done[id(value)] = _built(value.content, done)
        elif isinstance(value, dict):
            done[id(value)] = {key: _built(item, done) for key, item in value.items()}
        elif isinstance(value, list | tuple | set | frozenset):
            done[id(value)] = [_built(item, done) for item in value]
        else:
            raise _NotDataError("a type or a function")
    return done[id(value)]
