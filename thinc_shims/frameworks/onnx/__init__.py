"""ONNX files, which onnxruntime runs and nothing trains."""

from thinc_shims.framework import Framework

FRAMEWORK = Framework(
    "onnx",
    packages=("onnx", __name__),  # A file comes in our `OnnxModel`.
    ways_in={("onnxruntime", "InferenceSession"): "Pass the path of its ONNX file."},
    extra="serve",
    file_suffixes=(".onnx",),
    out_of_memory_texts=("Failed to allocate memory", "bad_alloc", "bad allocation"),
)
