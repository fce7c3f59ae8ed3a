"""Patches of Qualcomm's backend, and fxmend's passes in the form that it takes."""
