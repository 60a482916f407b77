.PHONY: test-frameworks

# Beside .venv and not in it: the lock file would bring a CUDA build of torch with them.
.tools/frameworks/.installed: tests/proofs/frameworks/requirements.txt | install
	$(BIN)/uv pip install --quiet --no-deps --python $(BIN)/python --target $(@D) -r $<
	touch $@

test-frameworks: install .tools/frameworks/.installed
	$(BIN)/pytest -m frameworks -n 2 tests/proofs
