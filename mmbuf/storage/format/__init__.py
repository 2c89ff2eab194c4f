"""What the bytes in a folder mean. `docs/format.md` specifies them."""
