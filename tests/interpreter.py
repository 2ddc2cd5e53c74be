"""Mends Triton's interpreter, and spares it work that it repeats for every operation on a tile."""

import dataclasses

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def amend(patches):
    compare_as_booleans(patches)
    patch_language_once(patches)
    remember_types(patches)
    # It works out whether each integer operation overflows, for an assertion that only its debug mode makes.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patches.setattr(interpreter.interpreter_builder, "options", options)


def compare_as_booleans(patches):
    """Theirs gives a comparison its operands' type, and so broadcasts that of two floats as a float."""

    def binary_op(*args, theirs=interpreter.InterpreterBuilder.binary_op):
        result = theirs(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    patches.setattr(interpreter.InterpreterBuilder, "binary_op", binary_op)


def patch_language_once(patches):
    """For a launch, and not at each call of a helper."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    patches.setattr(interpreter, "_patch_lang", patch_once)
    patches.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def remember_types(patches):
    """Half of its time goes into deriving the same few types again. A type's name says all about it."""

    def remember(owner, name, key):
        theirs, known = getattr(owner, name), {}

        def function(*args):
            if (result := known.get(at := key(*args))) is None:
                result = known[at] = theirs(*args)
            return result

        patches.setattr(owner, name, function)

    def tensor(self, handle, type, theirs=tl.tensor.__init__):
        if type.name not in fields:
            theirs(self, None, type)
            fields[type.name] = dict(vars(self))
        vars(self).update(fields[type.name], handle=handle)

    def broadcast(self, left, right, theirs=TritonSemantic.broadcast_impl_value):
        are_alike = left.type.is_block() == right.type.is_block() and left.handle.data.shape == right.handle.data.shape
        return (left, right) if are_alike else theirs(self, left, right)

    fields = {}
    remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    remember(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    remember(tl.block_type, "to_ir", lambda block, _: block.name)
    remember(TritonSemantic, "computation_type_impl", lambda _, a, x, b, y, z: (a.name, x, b.name, y, z))
    patches.setattr(tl.tensor, "__init__", tensor)
    patches.setattr(TritonSemantic, "broadcast_impl_value", broadcast)
