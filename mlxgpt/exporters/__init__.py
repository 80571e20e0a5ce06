"""Models written in other tools' formats."""
