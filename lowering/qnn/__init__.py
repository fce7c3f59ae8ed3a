"""Qualcomm's backend, with fxmend's passes inside it. Only the worker imports these modules."""
