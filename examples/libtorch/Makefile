# TORCH is the folder of libtorch, or that of Python's torch package, which holds the same.
TORCH ?= $(shell python -c "import torch; print(torch.__path__[0])")
OUT ?= build

# Nothing here names a symbol of libtorch_cuda, which registers the GPU's runner when it is loaded.
LIBRARIES = -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10

$(OUT)/run: run.cpp
	mkdir -p $(OUT)
	$(CXX) -std=c++20 -I$(TORCH)/include $< -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib $(LIBRARIES) -o $@
