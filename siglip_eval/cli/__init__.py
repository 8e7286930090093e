"""The siglip-eval and siglip-pack commands: parse, call, print."""
