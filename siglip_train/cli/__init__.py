"""The siglip-train command: parse, call, print."""
