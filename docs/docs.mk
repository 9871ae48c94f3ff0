# The documentation site. Open site/index.html, or run `.venv/bin/mkdocs serve` to have search too.
.PHONY: docs
docs: .venv/.hixl .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# A test builds the site.
test test-all: .venv/.docs
