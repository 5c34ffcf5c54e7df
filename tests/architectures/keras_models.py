import keras
import numpy
import tensorflow as tf
from keras import applications, layers
from keras.src.applications import convnext, densenet, efficientnet, resnet

from thinc_shims import wrap

from . import floats

_TOP = {"weights": None, "classes": 5, "input_shape": (32, 32, 3), "classifier_activation": None}
PIXELS = 127.5 + 50 * floats(4, 32, 32, 3)
TEXTS = numpy.array([["the café is good"], [""], ["good good tea"], ["bad, and cold"]])


def resnet_v2():
    def stacks(x):
        x = resnet.stack_residual_blocks_v2(x, 4, 2, name="conv2")
        return resnet.stack_residual_blocks_v2(x, 8, 2, stride1=1, name="conv3")

    return resnet.ResNet(stacks, True, True, **_TOP), floats(4, 32, 32, 3)


def text_classifier():
    words = layers.TextVectorization()
    words.adapt(TEXTS[:3])
    stack = [words, layers.Embedding(9, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3))]
    return keras.Sequential([keras.Input((1,), dtype="string"), *stack, layers.Dense(2)]), TEXTS


def wide_and_deep():
    X = {
        "age": 40 + 10 * floats(4, 1),
        "city": numpy.array([["Zürich"], ["Oslo"], [""], ["Oslo"]]),
        "plan": numpy.array([[10], [30], [10], [20]]),
    }
    dtypes = {"age": "float32", "city": "string", "plan": "int64"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}

    def adapted(layer, name):
        layer.adapt(X[name][:3])
        return layer(inputs[name])

    def embedded(column):
        return layers.Flatten()(layers.Embedding(5, 2)(column))

    features = [
        adapted(layers.Normalization(), "age"),
        embedded(adapted(layers.Discretization(num_bins=3), "age")),
        embedded(adapted(layers.StringLookup(), "city")),
        embedded(adapted(layers.IntegerLookup(), "plan")),
    ]
    wide = layers.Concatenate()(features)
    return keras.Model(inputs, layers.Dense(2)(wide) + layers.Dense(2, "relu")(wide)), X


MODELS = {
    "MobileNet": lambda: (applications.MobileNet(alpha=0.25, **_TOP), floats(4, 32, 32, 3)),
    "MobileNetV3": lambda: (applications.MobileNetV3Small(alpha=0.25, **_TOP), PIXELS),
    "EfficientNet": lambda: (efficientnet.EfficientNet(0.25, 0.25, 32, **_TOP), PIXELS),
    "ConvNeXt": lambda: (convnext.ConvNeXt([1] * 4, [4, 4, 8, 8], 0.0, 0.1, **_TOP), PIXELS),
    "DenseNet": lambda: (densenet.DenseNet([1] * 4, **_TOP), floats(4, 32, 32, 3)),
    "ResNetV2": resnet_v2,
    "A BiLSTM on raw text": text_classifier,
    "Wide and deep on mixed columns": wide_and_deep,
}


def reference(model, X):
    inputs = keras.tree.map_structure(tf.constant, X)

    def gradients(dY):
        before = [variable.numpy() for variable in model.variables]
        with tf.GradientTape() as tape:
            Y = model(inputs, training=True)
        found = tape.gradient(Y, model.trainable_variables, tf.constant(dY))
        for variable, value in zip(model.variables, before, strict=True):
            variable.assign(value)
        paths = {id(x): path for path, x, _ in wrap(model).shims[0].backend.variables()}
        pairs = zip(model.trainable_variables, found, strict=True)
        return {paths[id(x)]: tf.convert_to_tensor(gradient).numpy() for x, gradient in pairs}

    return model(inputs, training=False).numpy(), gradients
