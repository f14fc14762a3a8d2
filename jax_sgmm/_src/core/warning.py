"""The library's two warnings."""


class FallbackWarning(UserWarning):
    """A GPU call was served by the slow XLA path, since the CUDA kernels could not serve it."""


class SlowPathWarning(UserWarning):
    """A call takes over twice as long as an equivalent one, which the message names."""


FallbackWarning.__module__ = SlowPathWarning.__module__ = "jax_sgmm"  # where users find them
