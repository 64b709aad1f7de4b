"""One module for each kind of model. CONTRIBUTING.md shows how to add one."""
