"""Declaration and validation of settings. Imports no heavy library, so that invalid options fail quickly."""
