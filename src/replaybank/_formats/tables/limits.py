"""Bounds on a table, well above real data, so that a foreign or broken file is refused early."""

LONGEST_CSV_LINE = 16 << 20  # characters; also of a quoted cell that spans lines
LONGEST_JSON = 256 << 20  # characters in a line of JSON Lines, or in a whole JSON document
MOST_CSV_COLUMNS = 250_000  # an Atari frame and its successor have 201,600 values
MOST_FIELDS = 4096  # once numbered columns are gathered into vectors
MOST_TITLE_LINES = 100
MOST_NOTE_ROWS = 50
CHARACTERS_AT_ONCE = 1 << 20
