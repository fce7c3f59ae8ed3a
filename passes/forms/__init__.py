"""Other spellings of an operator, which fixes share."""
