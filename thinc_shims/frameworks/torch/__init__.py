"""PyTorch modules, TorchScript, and `torch.export` programs."""

from thinc_shims.framework import Framework

FRAMEWORK = Framework(
    "torch",
    packages=("torch",),
    layer_name="pytorch",
    tensor_types=(("torch", "Tensor"),),
    control_flow_errors=(("torch", "_StopRecomputationError"),),
    out_of_memory_texts=("DefaultCPUAllocator: can't allocate", "std::bad_alloc", "out of memory"),
    # `torch.compiler.assume_constant_result` sets this, but its import takes seconds.
    constant_marks={"_dynamo_marked_constant": True},
)
