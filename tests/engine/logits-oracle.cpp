// The untraced engine's logits at every position of a text, computed in passes of a given width.
//
//   logits-oracle MODEL.gguf WIDTH TOKEN...   writes rows of floats to standard output

#include "llama.h"

#include <algorithm>
#include <cstdio>
#include <string>

int main(int argc, char ** argv) {
    if (argc < 4) {
        return 2;
    }
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) {
        return 1;
    }
    const int width = std::stoi(argv[2]), count = argc - 3;

    llama_context_params params = llama_context_default_params();
    params.n_ctx                = count;
    params.n_batch = params.n_ubatch = width;
    params.n_threads = params.n_threads_batch = 2;
    llama_context * context = llama_init_from_model(model, params);

    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (llama_pos start = 0; start < count; start += width) {
        const llama_pos   end   = std::min(start + width, count);
        llama_batch_ext * batch = llama_batch_ext_init(context);
        for (llama_pos position = start; position < end; ++position) {
            const int32_t row = llama_batch_ext_add_token(batch, 0, std::stoi(argv[3 + position]));
            llama_batch_ext_set_pos(batch, row, &position);
            llama_batch_ext_set_output_logits(batch, row, true);
        }
        if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) {
            return 1;
        }
        for (int32_t row = 0; row < end - start; ++row) {
            fwrite(llama_get_logits_ith(context, row), sizeof(float), vocabulary, stdout);
        }
        llama_batch_ext_free(batch);
    }
    llama_free(context);
    llama_model_free(model);
}
