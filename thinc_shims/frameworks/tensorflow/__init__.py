"""`tf.Module`, loaded SavedModels, and the TensorFlow under Keras."""

from thinc_shims.framework import Framework

FRAMEWORK = Framework(
    "tensorflow",
    packages=("tensorflow",),
    environment={"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    tensor_types=(
        ("tensorflow", "Tensor"),
        ("tensorflow", "Variable"),
        ("tensorflow", "CompositeTensor"),
    ),
    # `tf.autograph.experimental.do_not_convert` sets this, but it is needed before any import.
    unconverted_marks={"autograph_info__": None},
)
