"""What the public functions compute from checked arguments, with their derivatives."""
