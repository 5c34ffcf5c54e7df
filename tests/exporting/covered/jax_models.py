import jax
from flax import linen, nnx

from . import ids, images, items, rows, steps


def rngs():
    return {"rngs": nnx.Rngs(0)}


def dense():
    return nnx.Sequential(nnx.Linear(4, 5, **rngs()), jax.nn.gelu, nnx.Linear(5, 3, **rngs()))


def convolutions():
    second = nnx.Conv(6, 2, (3, 3), padding="VALID", feature_group_count=2, **rngs())
    return nnx.Sequential(nnx.Conv(4, 6, (3, 3), 2, **rngs()), jax.nn.relu, second)


def pool(X):
    return nnx.avg_pool(nnx.max_pool(X, (2, 2), (2, 2)), (2, 2), (2, 2)).mean((1, 2))


def norms():
    return nnx.Sequential(
        nnx.BatchNorm(4, **rngs()), nnx.GroupNorm(4, 2, **rngs()), nnx.LayerNorm(4, **rngs())
    )


def attention():
    return nnx.MultiHeadAttention(2, 4, 6, decode=False, **rngs())


def both_ways(cell):
    return nnx.Bidirectional(*(nnx.RNN(cell(4, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1)))


MODELS = {
    "Dense": [(dense, rows), (lambda: linen.Dense(3), rows)],
    "Convolution": [(convolutions, images), (lambda: linen.Conv(3, (3,), 2), steps)],
    "Pooling": [(lambda: nnx.Sequential(pool), images)],
    "Normalisation": [(norms, images), (linen.BatchNorm, rows)],
    "Embedding": [(lambda: nnx.Embed(11, 3, **rngs()), ids), (lambda: linen.Embed(11, 3), ids)],
    "LSTM": [
        (lambda: both_ways(nnx.LSTMCell), steps),
        (lambda: linen.RNN(linen.OptimizedLSTMCell(3)), steps),
    ],
    "GRU": [
        (lambda: nnx.RNN(nnx.GRUCell(4, 3, **rngs())), steps),
        (lambda: linen.RNN(linen.GRUCell(3)), steps),
    ],
    "Attention": [(attention, steps), (lambda: linen.MultiHeadDotProductAttention(2), steps)],
    "`wrap_sequences`": [(lambda: both_ways(nnx.GRUCell), items), (attention, items)],
}
