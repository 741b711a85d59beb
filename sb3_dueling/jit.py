"""The decorators for Numba kernels. Only kernel modules import this one, so that the rest runs without Numba."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config, njit, typeof, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, register_jitable

IS_JIT_DISABLED = bool(config.DISABLE_JIT)  # type: ignore[attr-defined]  # kernels then run as Python


def _hash_sources() -> str:
    """Hash every file that a kernel may call into: ``td.py``, ``quantiles.py``, and each file that mentions this module."""
    sources = {path: path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")) if path.is_file()}
    dependencies = [text for path, text in sources.items() if path.stem in ("td", "quantiles", "jit") or b"jit" in text]
    return hashlib.sha256(b"".join(dependencies)).hexdigest()


class _KernelCache(FunctionCache):
    """Numba's default cache tracks only the file that defines a kernel, and raises on I/O errors."""

    SOURCE_HASH = _hash_sources()

    def _index_key(self, *args: Any) -> tuple:
        return (*super()._index_key(*args), self.SOURCE_HASH)

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # unpickling a corrupt file can raise any exception
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with suppress(Exception):
            super().save_overload(*args)


def _compile(function: Callable, **options: Any) -> Any:
    options["no_cfunc_wrapper"] = True
    dispatcher: Any = njit(**options)(function)
    with suppress(RuntimeError, OSError):  # no cache directory is writable, so each process compiles
        dispatcher._cache = _KernelCache(function)
    return dispatcher


# Sums may be reordered, but NaN and infinity propagate, so that divergence is still detected.
FASTMATH_OPTIONS: Any = dict(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
kernel: Callable[[Callable], Any] = partial(_compile, nogil=True, **FASTMATH_OPTIONS)
exact_kernel: Callable[[Callable], Any] = partial(_compile, fastmath=False)  # or it would inherit its caller's flags
# Called only by kernels. Without a Python wrapper it compiles faster, and it is cached inside its callers.
# A call that is not inlined links to another copy in the compiling process than in the cache, which may round differently.
subroutine: Any = register_jitable(forceinline=True, **FASTMATH_OPTIONS)


def shared_kernel(*argument_types: Any, decorator: Callable = kernel) -> Callable[[Callable], Any]:
    """
    Compile one version of a large kernel at import. Other kernels call its machine code, as if it were in a shared library.
    By default, Numba would optimize a copy of it for each caller, which doubles the time of a first run.
    """

    def compile_shared(function: Callable) -> Any:
        dispatcher = decorator(function)
        if IS_JIT_DISABLED:
            return dispatcher
        entry_point = dispatcher.compile(argument_types)
        dispatcher.disable_compile()
        result = dispatcher.overloads[argument_types]
        descriptor = copy.copy(result.fndesc)
        descriptor.mangled_name = f"{function.__module__}.{function.__name__}"  # Numba's own name differs between processes
        binding.add_symbol(descriptor.mangled_name, result.library.get_pointer_to_function(result.fndesc.mangled_name))
        dispatcher.targetctx.remove_user_function(entry_point)
        dispatcher.targetctx.insert_user_function(entry_point, descriptor)
        return dispatcher

    return compile_shared


def bind_types(dispatcher: Any, arguments: tuple) -> Callable:
    """Return the kernel without its dispatch, which is slow for named tuples. Later arguments must have the same types."""
    return dispatcher.compile(tuple(map(typeof, arguments)))


def subroutine_with_fallback(fallback: Callable) -> Callable[[Callable], Any]:
    """Like ``subroutine``, but ``fallback`` replaces the function under ``NUMBA_DISABLE_JIT=1``."""
    return lambda function: fallback if IS_JIT_DISABLED else subroutine(function)


@intrinsic
def as_pointer(typing_context: Any, address: Any) -> Any:
    """Cast an integer address to a void pointer, for ``numba.carray``."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.voidptr(types.intp), generate_code
