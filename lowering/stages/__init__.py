"""The steps of lowering one method. Each takes a candidate and gives a new one."""
