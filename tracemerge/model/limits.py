"""Limits on inputs, well above real use. docs/reference/inputs.md lists them."""

UNPACKED_BYTES = 256 << 30
# Real traces shrink up to about 100 times. The ratio is only checked past UNPACKED_FREELY.
UNPACKED_RATIO = 250
UNPACKED_FREELY = 256 << 20
COMPRESSION_LAYERS = 3
TEXT_BYTES = 4 << 30  # of a text file that is read whole
ROWS = 10**9  # of one table
RECORD_BYTES = 64 << 20  # JSON with no whole event in it, or one protobuf packet
DAMAGED_EVENTS = 1000  # past this, a file is refused and not salvaged
FOLDER_FILES = 1_000_000
NAME_CHARS = 250_000
DEPTH = 500  # of regions within regions
# Outputs spell each region's path in full, so their size follows these sums over all distinct paths of a host.
PATH_LEVELS = 10_000_000
PATH_CHARS = 500_000_000
