# The manylinux wheel, built into dist/. See build_wheel.py.
.PHONY: wheel

wheel: | $(BIN)/python
	$(BIN)/python -m pip install --quiet auditwheel build patchelf
	$(BIN)/python packaging/build_wheel.py dist
