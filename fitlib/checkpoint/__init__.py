"""What a checkpoint holds, and how it comes back. docs/checkpoint-format.md is the reference."""
