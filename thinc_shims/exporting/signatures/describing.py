"""Putting what the passes showed into specs."""

import dataclasses
import re
from typing import Any

from thinc.model import Model

from .description import Signature
from .dimensions import Search
from .example import Example, name_of, path_of, unique
from .inventory import inventory, ties
from .requests import read_request
from .specs import InputKind, OutputKind, Spec


def describe(model: Model, X: Any, dims: Any, training: bool, loss: Any) -> Signature:
    example = Example(model, X, training)
    names = example.names()
    request = read_request(dims, example, names)
    outputs = example.run(example.copies())[0]
    held = inventory(model)
    taken = set(names)
    out_names = unique([name_of("output", key) for key in outputs.keys], taken)
    search = Search(example, outputs)
    search.find(request)
    dimensions = search.dimensions()
    state = []
    for kinds, kind in (
        (("trainable", "frozen"), InputKind.PARAMETER),
        (("buffer", "transient"), InputKind.BUFFER),
    ):
        for path, x in held.items():
            if x.kind in kinds:
                name = unique(
                    [kind.value[0] + "_" + re.sub("[^a-z0-9_]", "_", path.lower())], taken
                )[0]
                spec = Spec(kind, name, path, x.value.dtype.name, x.value.shape)
                flag = "trainable" if kind is InputKind.PARAMETER else "persistent"
                state.append(dataclasses.replace(spec, **{flag: x.kind == kinds[0]}))
    ins = [
        Spec(InputKind.USER_INPUT, n, p, a.dtype.name, s)
        for n, p, a, s in zip(
            names, example.paths, example.arrays, search.input_shapes(), strict=True
        )
    ]
    outs = [
        Spec(OutputKind.USER_OUTPUT, n, path_of("Y", k), a.dtype.name, s)
        for n, k, a, s in zip(
            out_names,
            outputs.keys,
            outputs.arrays,
            search.output_shapes(out_names, None),
            strict=True,
        )
    ]
    return Signature(
        (*state, *ins),
        tuple(outs),
        example.structure,
        outputs.structure,
        dimensions,
        ties(model),
        training,
    )
