"""Pure JAX functions, and the NNX and Linen modules of Flax."""

from thinc_shims.framework import Framework

FRAMEWORK = Framework(
    "jax",
    packages=("flax", __name__),  # A plain function comes in our `JaxFunction`.
    environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    tensor_types=(("jax", "Array"), ("jaxlib", "ArrayImpl"), ("jax", "Tracer")),
    variable_types=(("flax", "Variable"),),
    # Its errors about tracers steer nothing: they are how we learn that a model must run eagerly.
    control_flow_errors=(),
    out_of_memory_texts=("RESOURCE_EXHAUSTED", "Out of memory allocating"),
)
