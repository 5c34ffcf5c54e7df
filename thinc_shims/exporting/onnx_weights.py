"""Writing each product with a weight as a MatMul of that weight, the form that quantizers know.

Exporters leave weights behind Transpose, Reshape and Split nodes, and in Gemm and Einsum.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from .onnx_builder import NodeBuilder, attributes_of
from .onnx_graphs import names_read, prune
from .steps import OPSET

# These only rearrange values, so their results are no larger than the weights.
_MOVES = {"Cast", "Concat", "Constant", "Flatten", "Identity", "Reshape", "Slice", "Split"}
_MOVES |= {"Squeeze", "Transpose", "Unsqueeze"}


class _Constants:
    """The values that depend on no input, which are computed when they are asked for."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.makers: dict[str, onnx.NodeProto] = {}
        # The matrices and larger tensors that each value is made of.
        self.roots = {x.name: {x.name} if len(x.dims) > 1 else set() for x in graph.initializer}
        for node in graph.node:
            names = list(names_read(node))
            if node.op_type in _MOVES and all(name in self.roots for name in names):
                roots = {root for name in names for root in self.roots[name]}
                self.roots |= dict.fromkeys(node.output, roots)
                self.makers |= dict.fromkeys(node.output, node)

    def value(self, name: str) -> numpy.ndarray:
        if name in self.stored:
            return numpy_helper.to_array(self.stored[name])
        node = self.makers[name]
        feed = {each: self.value(each) for each in names_read(node)}
        return ReferenceEvaluator(node, opsets={"": OPSET}).run([name], feed)[0]


class _Product(NamedTuple):
    """A node as `Reshape(X) @ matrix`, which is then reshaped, or has a bias added."""

    X: str
    weight: str
    matrix: numpy.ndarray
    inner_axes: int = 1
    """How many of X's last axes are summed over."""

    outer_shape: tuple[int, ...] = ()
    bias: str = ""


def expose_weights(graph: onnx.GraphProto, untie: bool = False) -> None:
    """Rewrite the products. A weight that is needed in two forms is left, unless to `untie` it."""
    _fold_shapes(graph)
    prune(graph)
    constants = _Constants(graph)
    found = {i: x for i, node in enumerate(graph.node) if (x := _product(node, constants))}
    tied = set() if untie else set(_needed_twice(graph, constants, found))
    g, stored = (
        NodeBuilder(prefix="untied/" if untie else "product/"),
        collections.defaultdict[str, list[numpy.ndarray]](list),
    )
    for index, product in reversed(found.items()):
        roots = constants.roots[product.weight]
        node, first = graph.node[index], len(g.nodes)
        if not roots.isdisjoint(tied) or (node.op_type == "MatMul" and product.weight in roots):
            continue
        forms = stored[root := min(roots, default=product.weight)]
        count, name = len(forms), f"{root}:{_position(product.matrix, forms)}"
        if len(forms) > count:
            graph.initializer.append(numpy_helper.from_array(product.matrix, name))
        _emit(g, product, name)
        g.nodes[-1].output[0] = node.output[0]
        del graph.node[index]
        for added in reversed(g.nodes[first:]):
            graph.node.insert(index, added)
    prune(graph)


def _fold_shapes(graph: onnx.GraphProto) -> None:
    """Write out the shapes of weights, for whose sake a quantizer would keep their floats too."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] in shapes:
            options = attributes_of(node)
            sizes = shapes[node.input[0]][options.get("start") : options.get("end")]
            value = numpy_helper.from_array(numpy.array(sizes, "int64"))
            node.CopyFrom(onnx.helper.make_node("Constant", [], list(node.output), value=value))


def _position(matrix: numpy.ndarray, forms: list[numpy.ndarray]) -> int:
    """Find a matrix in a list, or add it."""
    for index, form in enumerate(forms):
        if numpy.array_equal(form, matrix):
            return index
    forms.append(matrix)
    return len(forms) - 1


def _needed_twice(
    graph: onnx.GraphProto, constants: _Constants, products: dict[int, _Product]
) -> Iterator[str]:
    """Yield the weights that would take more room, such as a table that is an output layer too."""
    forms = collections.defaultdict[str, list[numpy.ndarray]](list)
    for index, node in enumerate(graph.node):
        names = set() if node.output[0] in constants.makers else set(names_read(node))
        if product := products.get(index):
            names.discard(product.weight)
            if len(roots := constants.roots[product.weight]) == 1:
                _position(product.matrix, forms[min(roots)])
        yield from (root for name in names for root in constants.roots.get(name, ()))
    for root, matrices in forms.items():
        if sum(matrix.size for matrix in matrices) > math.prod(constants.stored[root].dims):
            yield root


def _product(node: onnx.NodeProto, constants: _Constants) -> _Product | None:
    if node.op_type not in ("MatMul", "Gemm", "Einsum"):
        return None
    is_known = [name in constants.roots for name in node.input]
    if node.op_type == "Einsum":
        is_product = sorted(is_known) == [False, True]
        return _einsum(node, constants, is_known.index(True)) if is_product else None
    if is_known[:2] != [False, True]:
        return None
    X, weight, *bias = node.input
    options, matrix = attributes_of(node), constants.value(weight)
    if matrix.ndim != 2 or options.get("transA") or options.get("alpha", 1) != 1:
        return None
    if any(bias) and options.get("beta", 1) != 1:
        return None
    return _Product(X, weight, matrix.T if options.get("transB") else matrix, bias="".join(bias))


def _einsum(node: onnx.NodeProto, constants: _Constants, position: int) -> _Product | None:
    """Recognize a sum over the input's last axes, which leaves its others as they are."""
    operands, _, result = attributes_of(node)["equation"].replace(" ", "").partition("->")
    own, other = operands.split(",")[position], operands.split(",")[1 - position]
    inner = "".join(axis for axis in other if axis in own)
    leading = other.removesuffix(inner)
    outer = result.removeprefix(leading)
    if not (inner and outer and other.endswith(inner) and result.startswith(leading)):
        return None
    if "." in own or sorted(inner + outer) != sorted(set(own)) or len(set(own)) < len(own):
        return None
    weight = node.input[position]
    value = constants.value(weight).transpose([own.index(axis) for axis in inner + outer])
    shape = value.shape[len(inner) :]
    matrix = value.reshape(-1, math.prod(shape))
    return _Product(node.input[1 - position], weight, matrix, len(inner), shape)


def _emit(g: NodeBuilder, product: _Product, matrix: str) -> None:
    X = product.X
    if product.inner_axes > 1:
        leading = g.Shape(X, end=-product.inner_axes)
        X = g.Reshape(X, g.Concat(leading, [len(product.matrix)], axis=0), allowzero=1)
    Y = g.MatMul(X, matrix)
    if len(product.outer_shape) > 1:
        g.Reshape(Y, g.Concat(g.Shape(Y, end=-1), product.outer_shape, axis=0), allowzero=1)
    elif product.bias:
        g.Add(Y, product.bias)
