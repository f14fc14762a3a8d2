"""The library's vocabulary and array helpers. Nothing here knows a primitive or a backend."""
