# Models and programs for the tests of other architectures, weight types, KV caches and W8A8.

FAMILIES := $(CACHE)/families-$(call digest,scripts/families.py scripts/w8a8.py)
LIBCLANG := $(CACHE)/libclang-18.1.1
FAMILY_MODELS := $(foreach name,seeded gpt2.gguf w8a8-smollm2 w8a8-seeded,build/families/$(name)) family-programs

.PHONY: family-programs w8a8

family-programs: engine | $(LIBCLANG)
	@scripts/engine.sh patched $(SOURCE) $(ENGINE)/patched build/test-bin w8a8-engine avx2-server
	GGML_INCLUDE=$(SOURCE)/ggml/include GGML_LIBRARY=$(ENGINE)/patched/build/ggml/src LIBCLANG_PATH=$(LIBCLANG)/clang/native \
		BINDGEN_EXTRA_CLANG_ARGS=-I$$($(CC) -print-file-name=include) \
		cargo build --locked --manifest-path tests/ggml/Cargo.toml --target-dir $(CARGO_TARGET_DIR)/ggml
	@install $(CARGO_TARGET_DIR)/ggml/debug/ggml-decode build/test-bin

w8a8: engine build/families/w8a8-smollm2
	@scripts/engine.sh patched $(SOURCE) $(ENGINE)/patched build/bin w8a8-engine

$(LIBCLANG): | $(VENV)/ready
	rm -rf $@.part && $(VENV)/bin/pip install -q --target $@.part libclang==18.1.1 && mv $@.part $@

$(FAMILIES)/seeded: | engine
	$(VENV)/bin/python scripts/families.py seeded build/bin/llama-quantize $@.part && mv $@.part $@

$(FAMILIES)/gpt2.gguf: | $(VENV)/ready
	@mkdir -p $(@D)
	$(VENV)/bin/python scripts/families.py gpt2 $@.part && mv $@.part $@

$(FAMILIES)/w8a8-%: | $(VENV)/ready
	$(VENV)/bin/python scripts/w8a8.py $* $@.part && mv $@.part $@

build/families/%: $(FAMILIES)/%
	@mkdir -p $(@D)
	ln -sfn $< $@
