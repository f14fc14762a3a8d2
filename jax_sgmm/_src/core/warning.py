"""`SlowPathWarning`."""


class SlowPathWarning(UserWarning):
    """A call takes over twice as long as an equivalent one, which the message names."""


SlowPathWarning.__module__ = "jax_sgmm"  # the name that warning filters hold
