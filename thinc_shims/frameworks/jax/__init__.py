"""Pure JAX functions, and the models of Flax, Equinox and Haiku."""

from thinc_shims.framework import Framework

_ONE_OF_SEVERAL = "Choose one of its functions, as in JaxWrapper(f.apply[0], f.init(key, X))."

FRAMEWORK = Framework(
    "jax",
    packages=("flax", "equinox", "haiku", __name__),  # A function comes in our `JaxFunction`.
    ways_in={
        ("haiku", "Module"): "Pass the result of hk.transform, of a function that calls it.",
        ("haiku", "MultiTransformed"): _ONE_OF_SEVERAL,
        ("haiku", "MultiTransformedWithState"): _ONE_OF_SEVERAL,
        ("equinox", "State"): "Pass it with its module, as in wrap((model, state)).",
        ("flax", "TrainState"): 'Use JaxWrapper(state.apply_fn, {"params": state.params}).',
        ("flax", "GraphDef"): "Pass the module that nnx.merge makes of it and its state.",
    },
    environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    tensor_types=(("jax", "Array"), ("jaxlib", "ArrayImpl"), ("jax", "Tracer")),
    variable_types=(("flax", "Variable"),),
    # Its errors about tracers steer nothing: they are how we learn that a model must run eagerly.
    control_flow_errors=(),
    out_of_memory_texts=("RESOURCE_EXHAUSTED", "Out of memory allocating"),
)
