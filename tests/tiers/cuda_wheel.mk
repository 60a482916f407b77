.PHONY: test-cuda-wheel

# `===` refuses the CPU build, 2.13.0+cpu. The wheel and its libraries take 4.6 GB.
.tools/cuda-torch/.installed: | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) 'torch===2.13.0' numpy
	touch $@

test-cuda-wheel: install .tools/cuda-torch/.installed
	$(BIN)/pytest -m cuda_wheel tests/cuda_wheel
