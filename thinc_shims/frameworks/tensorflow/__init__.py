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
    # The first ends a dataset's iterator, and the others stop a step from outside.
    control_flow_errors=(
        ("tensorflow", "OutOfRangeError"),
        ("tensorflow", "CancelledError"),
        ("tensorflow", "AbortedError"),
    ),
    # oneDNN's kernels, which Intel's processors use, report a wrong shape as an AbortedError.
    bad_input_texts=("Operation received an exception",),
    # A Python callback or an importer passes a ResourceExhaustedError on as another type.
    out_of_memory_texts=("OOM when allocating", "RESOURCE_EXHAUSTED"),
    # `tf.autograph.experimental.do_not_convert` sets this, but it is needed before any import.
    unconverted_marks={"autograph_info__": None},
)
