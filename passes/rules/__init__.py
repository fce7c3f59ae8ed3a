"""The rules about operators, one file for each subject."""
