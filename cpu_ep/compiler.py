"""Compiles a kernel to an object file with one C entry point."""

import importlib
import inspect
from collections.abc import Iterator
from itertools import count
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from cpu_ep.kernels.intrinsics import PointerType
from cpu_ep.launch import Kernel
from cpu_ep.records import ENTRY

_WORD = ir.IntType(64)


llvm.initialize_native_asmparser()


def build(kernel: Kernel, signature: Any) -> bytes:
    with global_compiler_lock:
        _, _, (code, _) = _library(kernel, signature).serialize_using_object_code()
    return code


def _library(kernel: Kernel, signature: Any) -> Any:
    """A signature of None is a plain function of int64 arguments; the thread pool is made of those."""
    module, factory = kernel.factory.split(".")
    function = getattr(importlib.import_module(f"cpu_ep.kernels.{module}"), factory)(**dict(kernel.structure))
    names = list(inspect.signature(function).parameters)
    kinds = (
        dict.fromkeys(names, "int")
        if signature is None
        else {"first": "int", "last": "int", **dict(signature)}
    )
    assert set(kinds) == set(names), f"{kernel.factory} takes {names}, and is given {list(kinds)}"
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    context = cpu_target.target_context
    parameters = tuple(_numba_type(kinds[name]) for name in names)
    library = context.codegen().create_library(kernel.factory)
    library.enable_object_caching()
    result = compiler.compile_extra(
        cpu_target.typing_context, context, function, parameters, None, flags, {}, library=library
    )
    library.add_ir_module(_entry_point(result, names, signature))
    library.finalize()
    return library


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in kind])
    return {"int": types.int64, "float": types.float64}.get(kind) or PointerType(np.dtype(kind[1:]))


def _entry_point(result: Any, names: list[str], signature: Any) -> ir.Module:
    """int64 entry(words, bases, thread, first, last), which decodes what `Launch.encode` wrote."""
    context = result.target_context
    module = context.create_module("entry")
    arity = len(names) if signature is None else 5
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())

    def word(table: ir.Value, index: ir.Value) -> ir.Value:
        return builder.load(builder.gep(builder.inttoptr(table, _WORD.as_pointer()), [index]))

    def decode(kind: Any, words: Iterator[ir.Value]) -> ir.Value:
        if isinstance(kind, tuple):
            return context.make_tuple(builder, _numba_type(kind), [decode(item, words) for item in kind])
        if kind in ("int", "float"):
            return builder.bitcast(next(words), context.get_value_type(_numba_type(kind)))
        base, offset, step = next(words), next(words), next(words)
        address = builder.add(
            builder.add(word(entry.args[1], base), offset), builder.mul(step, entry.args[2])
        )
        return builder.inttoptr(address, context.get_value_type(_numba_type(kind)))

    values = dict(zip(names, entry.args))
    if signature is not None:
        words = (word(entry.args[0], _WORD(index)) for index in count())
        values = {"first": entry.args[3], "last": entry.args[4]} | {
            n: decode(kind, words) for n, kind in signature
        }
    returned, parameters = result.signature.return_type, result.signature.args
    callee = context.declare_function(module, result.fndesc)
    _, value = context.call_conv.call_function(
        builder, callee, returned, parameters, [values[n] for n in names]
    )
    builder.ret(value if isinstance(returned, types.Integer) else _WORD(0))
    return module
