"""A spaCy pipeline on onnxruntime: its export, and the architecture that the result uses."""
