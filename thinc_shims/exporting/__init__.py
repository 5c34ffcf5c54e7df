"""Writing models as ONNX files and SavedModels, which run without this package."""
