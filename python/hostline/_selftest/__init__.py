"""`hostline selftest`: checks an installation on the hardware at hand."""
