"""The checker: runs a GRPO script, records it, and judges what it did."""
