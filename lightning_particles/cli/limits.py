"""How large a config may be. Each is far above real use, and low enough for a mistake to be refused at once."""

CONFIG_BYTES = 1_000_000
CONFIG_FILES = 200
CONFIG_VALUES = 100_000
CONFIG_DEPTH = 64
DEVICES = 1024
TRIALS = 1_000_000  # also the points of a grid
CHOICES = 10_000
