"""Makes torch.compile trace a function as if its scopes were not there.

Dynamo, the tracer of torch.compile, cannot look into an extension, and leaves a function uncompiled
if it enters one as a context manager. So it is told to treat a scope like `contextlib.nullcontext`,
one of the few context managers inside which it can also break a graph. Only tracing is affected: a
scope in code that runs uncompiled, on any thread, is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any, Self

from cuda_monitor._native.host.scopes import Scope, scope
from cuda_monitor._support import warn


class _AbsentScope:
    """What compiled code has in place of `cm.scope`, and of each scope. It records nothing."""

    name = ""
    is_open = False

    def __call__(self, name_or_function: object = None, /, **metadata: object) -> object:
        """After a graph break, Dynamo calls this with no arguments to enter the scope again."""
        return name_or_function if callable(name_or_function) else self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        pass


ABSENT = _AbsentScope()


def is_traced() -> bool:
    """False when it is called, and True to Dynamo when that traces the caller."""
    return False


def hide_scopes(dynamo: ModuleType, never_compiled: Iterable[CodeType]) -> None:
    """Register with the module `torch._dynamo`. If that fails, warn and go on.

    Code in `never_compiled` is still traced as part of a caller, but otherwise runs as it is.
    """
    try:
        _register(dynamo, never_compiled)
    except Exception as error:
        warn(
            f"cm.scope does not know this version of torch.compile ({error!r}). A function that has"
            " a scope inside may be left uncompiled: put the scope around the call to it instead."
        )


def _register(dynamo: Any, never_compiled: Iterable[CodeType]) -> None:
    variable_class = _variable_class(dynamo.variables.ctx_manager.NullContextVariable)
    same_object = dynamo.guards.GuardBuilder.ID_MATCH
    same_type = dynamo.guards.GuardBuilder.TYPE_MATCH

    def as_variable(builder: Any, value: object) -> Any:
        # With a guard on the type alone, modules whose scopes differ share their compiled code.
        builder.install_guards(same_object if value is scope else same_type)
        return variable_class(source=builder.source)

    builder_class = dynamo.variables.builder.VariableBuilder
    builder_class._type_dispatch().update({Scope: as_variable, _AbsentScope: as_variable})
    builder_class._id_dispatch()[id(scope)] = as_variable
    dynamo.substitute_in_graph(is_traced)(lambda: True)
    for code in never_compiled:
        dynamo.eval_frame.skip_code(code)


def _variable_class(null_context_variable: Any) -> Any:
    """The class that stands for a scope in Dynamo's interpreter. It behaves as `ABSENT` does."""

    class AbsentScopeVariable(null_context_variable):  # type: ignore[misc]
        def module_name(self) -> str:
            """With `fn_name`, what Dynamo calls to make the scope again after a graph break."""
            return __name__

        def fn_name(self) -> str:
            return "ABSENT"

        def python_type(self) -> type:
            return Scope

        def enter(self, tx: Any) -> Any:
            return self

        def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
            if name == "__enter__":
                return self
            if name == "__exit__":
                return self.exit(tx)
            return super().call_method(tx, name, args, kwargs)

        def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
            return args[0] if args and _is_callable(args[0]) else AbsentScopeVariable()

    return AbsentScopeVariable


def _is_callable(variable: Any) -> bool:
    """Only peeks at a value that is still unread, since reading a name would guard on its text."""
    kind = variable.python_type() if variable.is_realized() else variable.peek_type()
    return issubclass(kind, Callable)  # type: ignore[arg-type]
