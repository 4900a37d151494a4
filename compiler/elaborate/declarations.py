"""`param` and `output`."""

from compiler.elaborate.calls import as_call, construct
from compiler.elaborate.expressions import BUILT_IN, FUNCTIONS
from compiler.elaborate.graph import NetworkDraft
from compiler.elaborate.scopes import Scope
from compiler.layers.arguments import any_number, whole
from compiler.layers.parameters import Constant, Initial, Parameter
from compiler.layers.values import Param
from compiler.network import Node, Source
from compiler.syntax import ast
from runtime.executors.base import OUTPUT

_DISTRIBUTIONS = Initial.kinds()
_INITIAL_HELP = "it starts as a number, normal(std) or uniform(bound)"


def declare_parameter(declared: ast.Param, scope: Scope, graph: NetworkDraft) -> Node:
    report, evaluator = scope.report, scope.evaluator
    if declared.dtype.text != "f32":
        report.fail(declared.dtype.span, f"a parameter is f32, not `{declared.dtype.text}`")
    if varying := next((axis for axis in declared.axes if axis.varies), None):
        help = "declare the longest, and cut it in a formula: table[:dim(in, 0)]"
        report.fail(varying.span, "a parameter's size cannot vary", help)
    shape = tuple(evaluator.read(axis.size, "a size", whole(1)) for axis in declared.axes)
    if declared.initial is None:
        report.fail(declared.span, "a parameter needs `= INIT`", _INITIAL_HELP)
    parameter = Parameter(shape, _read_initial(declared.initial, scope))
    return graph.apply(scope.path.child(declared.name.text), Param(parameter), (), declared.span)


def _read_initial(written: ast.Expression, scope: Scope) -> Initial:
    call, evaluator = as_call(written), scope.evaluator
    if call and not (isinstance(written, ast.Name) and written.text in scope.constants):
        name = call.callee.text
        if name in _DISTRIBUTIONS:
            return construct(_DISTRIBUTIONS[name], call, evaluator)
        if name not in (*FUNCTIONS, *BUILT_IN, "dim"):
            scope.report.fail(call.callee.span, f"unknown starting value `{name}`", _INITIAL_HELP)
    return Constant(evaluator.read(written, "a parameter's starting value", any_number))


def read_outputs(model: ast.Model, scope: Scope) -> dict[str, Source] | None:
    """A lone output goes by no name. None if an error left any unknown."""
    lines = [entry for entry in model.body.entries if isinstance(entry, ast.Output)]
    for extra in lines[1:]:
        scope.report.add(extra.span, "a model has only one `output`", "list them: output a, b")
    outputs = {}
    for name in lines[0].names if lines else ():
        if name.text in outputs:
            scope.report.add(name.span, f"`{name.text}` is listed twice")
        outputs[name.text] = scope.lookup(name)
    if len(outputs) < 2:
        outputs = {OUTPUT: next(iter(outputs.values()), scope.current)}
    known = {name: output for name, output in outputs.items() if output}
    return known if len(known) == len(outputs) else None
