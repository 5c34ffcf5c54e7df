import jax
import numpy
from flax import nnx

from thinc_shims.registry.recipes import register

from .sizes import check_sizes


@register("thinc_shims.JaxCNN.v1")
class JaxCNN(nnx.Module):
    def __init__(self, width: int, depth: int = 4, window_size: int = 1) -> None:
        check_sizes(width, depth, window_size)
        rngs = nnx.Rngs(int(numpy.random.randint(2**31)))  # It follows the config's seed this way.
        self.blocks = nnx.Sequential(*[_Block(width, window_size, rngs) for _ in range(depth)])

    def __call__(self, X: jax.Array, mask: jax.Array) -> jax.Array:
        for block in self.blocks.layers:
            X = block(X, mask)
        return X


class _Block(nnx.Module):
    def __init__(self, width: int, window_size: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(width, width, 2 * window_size + 1, rngs=rngs)
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.dropout = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, X: jax.Array, mask: jax.Array) -> jax.Array:
        return X + self.dropout(nnx.relu(self.conv(self.norm(X) * mask[:, :, None])))
