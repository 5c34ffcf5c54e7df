"""PyLayers, each written once. Most gradients differ from what autograd would find."""

from thinc_shims import PyLayer


class Reverse(PyLayer):
    @staticmethod
    def forward(ctx, x, scale=1.0):
        ctx.scale = scale
        ctx.mark_not_inplace(x)
        return x

    @staticmethod
    def backward(ctx, dy):
        return -ctx.scale * dy


class StraightThrough(PyLayer):
    """Rounds, and passes the gradient on, damped where the input is large."""

    @staticmethod
    def forward(ctx, x, *, step=0.5):
        ctx.save_for_backward(x)
        return (x / step + 0.5) // 1.0 * step

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        return dy / (1 + x * x)


class Everything(PyLayer):
    """All five methods, with nested, integer, keyword and plain values going in and out."""

    @staticmethod
    def forward(ctx, pair, ids, label="x", *, table):
        a, b = pair
        constant = a + 1
        ctx.save_for_backward({"pair": [a, b], "factor": 3.0}, table["w"] * 2)
        ctx.mark_non_differentiable(constant)
        ctx.mark_not_inplace(a)
        ctx.set_materialize_grads(False)
        return a * b, {"label": label + "!", "constant": constant}, ids + 1, None

    @staticmethod
    def backward(ctx, dy, d_constant, d_ids):
        assert d_constant is None
        assert d_ids is None
        saved, twice = ctx.saved_tensor()
        a, b = saved["pair"]
        return (dy * b * saved["factor"], dy * a), None, {"v": None, "w": dy * twice}


class Three(PyLayer):
    """The gradient is 1 more for each output whose gradient was None."""

    @staticmethod
    def forward(ctx, x, materialize):
        constant = x * 4
        ctx.mark_non_differentiable(constant)
        ctx.set_materialize_grads(materialize)
        return x * 2, x * 3, constant

    @staticmethod
    def backward(ctx, first, second, third):
        return first + (1.0 if second is None else second) + (1.0 if third is None else third)


class InPlace(PyLayer):
    @staticmethod
    def forward(ctx, x):
        x *= 2
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        x += 1
        dy *= x
        return dy


class Product(PyLayer):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensor()
        return dy * b, 10 * dy * a


class Inverse(PyLayer):
    """1 / x, whose backward uses the input, the output or an intermediate value."""

    @staticmethod
    def forward(ctx, x, using):
        y = 1 / x
        ctx.using = using
        if using == "attribute":
            ctx.square = y * y
        else:
            ctx.save_for_backward({"input": x, "output": y, "hidden": y * y}[using])
        return y

    @staticmethod
    def backward(ctx, dy):
        if ctx.using == "attribute":
            return -dy * ctx.square
        (saved,) = ctx.saved_tensor()
        if ctx.using == "input":
            return -dy / (saved * saved)
        return -dy * (saved * saved if ctx.using == "output" else saved)


class Faulty(PyLayer):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return (x * 2, x * 3) if fault == "signature" else x * 2

    @staticmethod
    def backward(ctx, dy):
        if ctx.fault == "number":
            return dy, None
        if ctx.fault == "rank":
            return dy[0]
        if ctx.fault == "rows":
            return dy[:1]
        return 1.0
