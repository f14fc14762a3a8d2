"""The narrow dtypes, and the blocks that share a scale."""

import jax.numpy as jnp
import numpy as np

E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E2M1 = np.dtype(jnp.float4_e2m1fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
BF16 = np.dtype(jnp.bfloat16)
F32 = np.dtype(jnp.float32)
# An element times one of these has at most 8 significant bits, so it is exact in bfloat16.
NARROW_SCALES = (E8M0, E4M3)

Block = tuple[int, int | None]
