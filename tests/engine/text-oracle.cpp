// llama.cpp's own tokenizer and default sampler chain, for vocabularies that come without a model. Prints JSON.
//
//   text-oracle tokenize VOCABULARY.gguf TEXTS   TEXTS holds texts that each end in a NUL
//   text-oracle sample COUNT LOGITS              LOGITS holds rows of COUNT floats

#include "llama.h"

#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

namespace {

template <typename Work> double seconds(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int tokenize(const char * path, const std::string & texts) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only         = true;
    llama_model * model       = llama_model_load_from_file(path, params);
    if (!model) {
        return 1;
    }
    for (size_t at = 0; at < texts.size(); at += strlen(&texts[at]) + 1) {
        int32_t count = static_cast<int32_t>(strlen(&texts[at]));
        std::vector<llama_token> tokens(3 * static_cast<size_t>(count) + 8);
        const double time = seconds([&] {
            count = llama_tokenize(llama_model_get_vocab(model), &texts[at], count, tokens.data(), static_cast<int32_t>(tokens.size()), true, true);
        });
        printf(R"({"seconds": %g, "tokens": [)", time);
        for (int32_t i = 0; i < count; ++i) {
            printf(i == 0 ? "%d" : ",%d", tokens[i]);
        }
        puts("]}");
    }
    llama_model_free(model);
    return 0;
}

int sample(size_t count, const std::string & rows) {
    llama_sampler * chain = llama_sampler_chain_init(llama_sampler_chain_default_params());
    llama_sampler_chain_add(chain, llama_sampler_init_top_k(40));
    llama_sampler_chain_add(chain, llama_sampler_init_top_p(0.95f, 0));
    llama_sampler_chain_add(chain, llama_sampler_init_min_p(0.05f, 0));
    llama_sampler_chain_add(chain, llama_sampler_init_temp(0.8f));
    llama_sampler_chain_add(chain, llama_sampler_init_dist(1));

    std::vector<float>            logits(count);
    std::vector<llama_token_data> candidates(count);
    for (size_t at = 0; at < rows.size(); at += count * sizeof(float)) {
        memcpy(logits.data(), &rows[at], count * sizeof(float));
        printf("{\"seconds\": %g}\n", seconds([&] {
            for (size_t i = 0; i < count; ++i) {
                candidates[i] = { static_cast<llama_token>(i), logits[i], 0.0f };
            }
            llama_token_data_array array = { candidates.data(), count, -1, false };
            llama_sampler_apply(chain, &array);
        }));
    }
    llama_sampler_free(chain);
    return 0;
}

} // namespace

int main(int argc, char ** argv) {
    if (argc != 4) {
        return 2;
    }
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    std::ifstream     file(argv[3], std::ios::binary);
    const std::string input(std::istreambuf_iterator<char>(file), {});
    return strcmp(argv[1], "tokenize") == 0 ? tokenize(argv[2], input) : sample(std::stoul(argv[2]), input);
}
