# The documentation site.
