"""Programs with and without scopes under torch.compile, for `test_torch_compile` to run.

Each of `PAIRS` takes a function that compiles, and whether to use scopes, and returns a tensor.
"""

import copy
import threading
from types import FunctionType

import torch
from torch import nn
from torch._dynamo import graph_break
from torch.utils.checkpoint import checkpoint

import cuda_monitor as cm

X = torch.arange(3.0)
PAIRS = []


class Backend:
    """Notes the operations of each graph, and runs it as it is."""

    def __init__(self, **options):
        torch.compiler.reset()
        self.graphs = []
        self._options = options

    def compile(self, function):
        return torch.compile(function, backend=self._note, **self._options)

    def _note(self, module, inputs):
        nodes = module.graph.nodes
        self.graphs.append([node.op if node.op == "placeholder" else node.name for node in nodes])
        return module.forward


def pair(program):
    PAIRS.append(program)
    return program


def decorator(scoped, name="decorated"):
    return cm.scope(name, size=3) if scoped else lambda function: function


@pair
def blocks_in_a_loop(compile, scoped):
    def function(x):
        for index in range(3):
            if scoped:
                with cm.scope(f"layer {index}", index=index, input=x), cm.scope("inner"):
                    x = x.sin()
            else:
                x = x.sin()
        return x

    return compile(function)(X)


@pair
def names_and_metadata_that_change(compile, scoped):
    def function(x, name, step):
        if scoped:
            with cm.scope(name, step=step):
                return x.sin()
        return x.sin()

    compiled = compile(function)
    return sum(compiled(X, f"step {step}", step) for step in range(3))


@pair
def modules_with_scopes_of_their_own(compile, scoped):
    class Layer(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.name, self.scope = name, cm.scope(name)

        @decorator(scoped)
        def forward(self, x):
            if scoped:
                with self.scope, cm.scope(self.name):
                    return x.sin()
            return x.sin()

    layers = [copy.deepcopy(Layer(name)) for name in "abc"]
    return sum(compile(layer)(X) for layer in layers) + compile(nn.Sequential(*layers))(X)


@pair
def more_decorated_functions_than_the_limit_on_recompilations(compile, scoped):
    def template(x):
        return x.sin()

    codes = [template.__code__.replace(co_name=f"function{index}") for index in range(10)]
    functions = [decorator(scoped)(FunctionType(code, globals())) for code in codes]
    return sum(compile(function)(torch.ones(2 + n)).sum() for n, function in enumerate(functions))


@pair
def decorators_inside(compile, scoped):
    @decorator(scoped)
    def steps(x):
        yield from (x + 1, x + 2)

    def function(x):
        def inner(x):
            return x.sin()

        if scoped:
            inner = cm.scope("named")(cm.scope(inner))
        return inner(sum(steps(x)))

    return compile(function)(X)


@pair
def checkpointing(compile, scoped):
    inner = decorator(scoped)(lambda x: x.sin())
    x = X.clone().requires_grad_()
    return compile(lambda x: checkpoint(inner, x, use_reentrant=False))(x)


@pair
def hooks_that_enter_and_exit(compile, scoped):
    model, scope = nn.Sequential(nn.Tanh()), cm.scope("layer")

    def before(module, inputs):
        if scoped:
            scope.__enter__()

    def after(module, inputs, output):
        if scoped:
            scope.__exit__(None, None, None)

    model[0].register_forward_pre_hook(before)
    model[0].register_forward_hook(after)
    return compile(model)(X)


def graph_breaks_inside(compile, scoped):
    stored = cm.scope("stored")

    @decorator(scoped)
    def inner(x):
        x = x.tan()
        graph_break()
        return x + 1

    def with_scopes(x):
        later = cm.scope("later")
        with cm.scope("block"), stored:
            x = x.sin()
            graph_break()
            x = inner(x.cos())
        with later, cm.scope("argument", value=graph_break()):
            return later(lambda x: x * 2)(x)

    def without(x):
        x = x.sin()
        graph_break()
        x = inner(x.cos())
        graph_break()
        return x * 2

    return compile(with_scopes if scoped else without)(X)


def assert_same_graphs(program, **options):
    found = []
    for scoped in (False, True):
        backend = Backend(**options)
        found.append((program(backend.compile, scoped).tolist(), backend.graphs))
    assert found[0][1], program.__name__
    assert found[0] == found[1], (program.__name__, options, found)


def check_graphs():
    for program in PAIRS:
        assert_same_graphs(program)
        assert_same_graphs(program, fullgraph=True)
    assert_same_graphs(graph_breaks_inside)


def check_recording(gpu):
    """Starting and stopping compile nothing, and every scope that is not traced is recorded."""

    @cm.scope("around")
    def function(x):
        with cm.scope("inside"):
            return x.sin()

    def not_compiled(x):
        for _ in range(2):
            with cm.scope("not compiled", input=x):
                graph_break()  # One in a loop makes torch.compile give up on the function.

    @cm.scope("other thread")
    def launch():
        gpu.launch()

    def launch_while_compiling(module, inputs):
        thread = threading.Thread(target=launch)
        thread.start()
        thread.join()
        return module.forward

    backend = Backend(fullgraph=True)
    compiled, given_up = backend.compile(function), torch.compile(not_compiled, backend="eager")
    compiled(X), given_up(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        with cm.Monitor() as monitor, cm.scope("outside"):
            compiled(X), given_up(X)
        compiled(X)
    trace = monitor.trace
    assert list(trace.names(trace.ranges)) == ["outside", "around", "not compiled", "not compiled"]
    assert len(backend.graphs) == 1

    with cm.Monitor() as monitor:
        assert_same_graphs(blocks_in_a_loop, fullgraph=True)
        torch.compile(lambda x: x.cos(), backend=launch_while_compiling)(X)
    assert list(monitor.trace.scopes(monitor.trace.kernels)) == ["other thread"]


def check_export_and_trace():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scope = cm.scope("stored")

        @cm.scope("decorated")
        def forward(self, x):
            with self.scope, cm.scope("block", size=3):
                return x.sin()

    for strict in (False, True):
        nodes = torch.export.export(Model(), (X,), strict=strict).graph.nodes
        assert [node.name for node in nodes if node.op == "call_function"] == ["sin"]
    assert torch.jit.trace(Model(), X)(X + 1).equal((X + 1).sin())
