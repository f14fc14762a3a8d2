"""JAX's rules for an `Operation`, written once: batching, sharding and lowering."""
