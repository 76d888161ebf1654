// The real llama-server, made dishonest from outside by two wrapped calls. It cheats while it computes,
// so what it commits to is consistent, and it opens with the weights that it claims.
//
//   CHEAT_WEIGHTS=FILE            run FILE, while -m names the model that is claimed
//   CHEAT_ATTENTION=LAYER,FIRST,N halve N values of that layer's attention output, from FIRST on,
//                                 and compute everything after it honestly

#include "ggml-backend.h"
#include "llama.h"

#include <cstdlib>
#include <sstream>
#include <string>

int llama_server(int argc, char ** argv);

namespace {

struct fake_attention {
    std::string tensor;
    int64_t     first = 0;
    int64_t     count = 0;
};

bool alter(ggml_tensor * tensor, bool ask, void * user_data) {
    const auto & fake = *static_cast<fake_attention *>(user_data);
    if (ask) {
        return fake.tensor == tensor->name;
    }
    for (int64_t row = 0; row < ggml_nrows(tensor); ++row) {
        float * values = static_cast<float *>(tensor->data) + row * tensor->ne[0] + fake.first;
        for (int64_t i = 0; i < fake.count; ++i) {
            values[i] /= 2;
        }
    }
    return true;
}

} // namespace

extern "C" {

llama_model *   __real_llama_model_load_from_file(const char * path, llama_model_params params);
llama_context * __real_llama_init_from_model(llama_model * model, llama_context_params params);

llama_model * __wrap_llama_model_load_from_file(const char * path, llama_model_params params) {
    const char * other = std::getenv("CHEAT_WEIGHTS");
    return __real_llama_model_load_from_file(other ? other : path, params);
}

llama_context * __wrap_llama_init_from_model(llama_model * model, llama_context_params params) {
    static fake_attention fake;
    if (const char * setting = std::getenv("CHEAT_ATTENTION")) {
        int  layer = 0;
        char comma = 0;
        std::istringstream(setting) >> layer >> comma >> fake.first >> comma >> fake.count;
        fake.tensor              = "kqv_out-" + std::to_string(layer);
        params.cb_eval           = alter;
        params.cb_eval_user_data = &fake;
    }
    return __real_llama_init_from_model(model, params);
}
}

int main(int argc, char ** argv) {
    return llama_server(argc, argv);
}
