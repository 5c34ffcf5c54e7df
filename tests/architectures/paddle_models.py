import copy

import paddle
from paddle.vision import models

from . import floats

_IMAGES = floats(4, 3, 32, 32)

MODELS = {
    "LeNet": lambda: (models.LeNet(5), floats(4, 1, 28, 28)),
    "ResNet-18": lambda: (models.resnet18(num_classes=5), _IMAGES),
    "MobileNetV2": lambda: (models.mobilenet_v2(scale=0.25, num_classes=5), _IMAGES),
    "ShuffleNetV2": lambda: (models.shufflenet_v2_x0_25(num_classes=5), _IMAGES),
    "SqueezeNet": lambda: (models.squeezenet1_1(num_classes=5), _IMAGES),
    "GoogLeNet": lambda: (models.googlenet(num_classes=5), floats(2, 3, 224, 224)),
}


def _first(outputs):
    return outputs[0] if isinstance(outputs, list | tuple) else outputs


def reference(model, X):
    twin = copy.deepcopy(model)

    def gradients(dY):
        before = paddle.get_rng_state()
        twin.train()
        _first(twin(paddle.to_tensor(X))).backward(paddle.to_tensor(dY))
        paddle.set_rng_state(before)
        return {path: x.grad.numpy() for path, x in twin.named_parameters() if x.grad is not None}

    twin.eval()
    return _first(twin(paddle.to_tensor(X))).numpy(), gradients
