"""Limits on inputs, well above real use. docs/inputs.md lists them."""

UNPACKED_BYTES = 256 << 30
# Real traces shrink up to about 100 times. The ratio is only checked past UNPACKED_FREELY.
UNPACKED_RATIO = 500
UNPACKED_FREELY = 256 << 20
COMPRESSION_LAYERS = 3
RECORD_BYTES = 64 << 20  # JSON with no whole event in it, or one protobuf packet
DAMAGED_EVENTS = 1000  # past this, a file is refused and not salvaged
FOLDER_FILES = 1_000_000
