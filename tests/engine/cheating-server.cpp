// The real llama-server, made dishonest from outside by a few wrapped calls. It cheats while it computes, so what it
// commits to is consistent and all that follows a cheat is computed honestly. It opens with the weights that it claims.
//
// The file that CHEATS names holds a JSON list, and is read again as each request starts. A cheat acts at all
// positions, or at "positions": [start, end]. Those that alter a whole pass go by the pass's first position.
//
//   "weights": FILE                       multiply by the matrices of another model
//   "lora": FILE                          apply an adapter
//   "control": VALUE                      apply a control vector that has this value everywhere
//   "scale": NAME, "by": "F"              multiply a node's values, or "count" of them from "first" on. NAME may be
//                                         that of the weights which the node reads, and F may be "nan" or "inf"
//   "swap": NAME, "with": N, "count": C   exchange C values of a node, from "first" or 0 on, with those from N on
//   "rope_base": BASE                     rotate Q and K by other angles
//   "late_q": true                        rotate Q as if it stood one position later
//   "next_token": true                    embed the token that follows a position
//   "hide": [start, end]                  attend to none of these positions
//   "window": N                           attend to the last N positions only
//   "peek": true                          attend to the next position too
//   "see_all": true                       attend to all earlier positions, in layers with a sliding window too
//   "fill": NAME, "to": VALUE             read this value in place of every element of a vector
//   "op": OP, "param": I, "to": VALUE     run all nodes of a ggml op with another integer or float parameter
//   "hparam": NAME, "to": VALUE           build the graph with another hyperparameter, for the whole request
//   "token": ID, "logit": VALUE           hand the sampler this logit
//
// With EMULATE_CUDA set, the server has an emulated GPU.

#include "commitllm.h"
#include "emulated-cuda.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "llama-model.h"
#include "llama.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

int llama_server(int argc, char ** argv);

namespace {

using json = nlohmann::json;

struct cheater {
    llama_model *   model   = nullptr;
    llama_context * context = nullptr;
    json            cheats;
    llama_hparams   own_hparams;
    bool            has_own_hparams = true;

    std::map<std::string, llama_model *>        models;
    std::map<std::string, llama_adapter_lora *> adapters;

    // Of the pass under way.
    std::vector<cl_row>    rows;
    std::set<const void *> altered_masks;

    // Of the node under way.
    std::vector<float>                 filling;
    std::vector<std::function<void()>> undo;
};

cheater & state() {
    static cheater self;
    return self;
}

bool acts_at(const json & cheat, uint32_t position) {
    return !cheat.contains("positions") || (cheat["positions"][0] <= position && position < cheat["positions"][1]);
}

// A tensor may lie on a device.
template <typename T> void edit(ggml_tensor * tensor, const std::function<void(T *)> & change) {
    std::vector<T> values(ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    change(values.data());
    ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
}

// The claimed weights have run, so the input is recorded as their kernel rounds it.
void multiply_again(ggml_tensor * node, const ggml_tensor * weights) {
    const ggml_context_ptr context(ggml_init({ 3 * (ggml_nbytes(node) + ggml_nbytes(node->src[1])) + (size_t{ 64 } << 20), nullptr, false }));

    ggml_tensor * input = ggml_dup_tensor(context.get(), node->src[1]);
    ggml_backend_tensor_get(node->src[1], input->data, 0, ggml_nbytes(input));
    ggml_tensor * product = ggml_mul_mat(context.get(), const_cast<ggml_tensor *>(weights), input);
    ggml_cgraph * graph   = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, product);
    ggml_graph_compute_with_ctx(context.get(), graph, llama_n_threads(state().context));
    ggml_backend_tensor_set(node, product->data, 0, ggml_nbytes(node));
}

// Calls `visit` with each row of a node at which a cheat acts. The last layer keeps only the last rows.
void for_each_row(const json & cheat, ggml_tensor * node, const std::function<void(float *, int64_t)> & visit) {
    const auto &  rows  = state().rows;
    const int64_t count = node->op == GGML_OP_ROPE ? node->ne[2] : node->ne[1];
    edit<float>(node, [&](float * values) {
        for (int64_t row = 0; row < count; ++row) {
            const int64_t width = ggml_nelements(node) / count;
            if (acts_at(cheat, rows[rows.size() - count + row].position)) {
                visit(values + row * width, width);
            }
        }
    });
}

// With one slot, the cache holds positions in order.
void alter_mask(const json & cheat, ggml_fp16_t * mask, int64_t width) {
    const auto & rows = state().rows;
    for (size_t row = 0; row < rows.size(); ++row) {
        const int64_t position = rows[row].position;
        if (!acts_at(cheat, position)) {
            continue;
        }
        ggml_fp16_t * cells = mask + row * width;
        const auto    hide  = [&](int64_t start, int64_t end) {
            std::fill(cells + std::min(start, position), cells + std::clamp<int64_t>(end, 0, position), ggml_fp32_to_fp16(-INFINITY));
        };
        if (cheat.contains("hide")) {
            hide(cheat["hide"][0], cheat["hide"][1]);
        }
        if (cheat.contains("window")) {
            hide(0, position + 1 - cheat["window"].get<int64_t>());
        }
        if (cheat.contains("see_all")) {
            std::fill(cells, cells + position, ggml_fp32_to_fp16(0));
        }
        if (cheat.contains("peek") && row + 1 < rows.size()) {
            cells[position + 1] = ggml_fp32_to_fp16(0);
        }
    }
}

bool is_named(const json & cheat, const char * key, const ggml_tensor * node) {
    const std::string name = cheat.value(key, "");
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_GET_ROWS) {
        return name == node->src[0]->name;
    }
    // A product passes its name on to the view of it that RoPE reads.
    return name == node->name && (node->op != GGML_OP_RESHAPE || node->src[0]->op != GGML_OP_MUL_MAT);
}

void shift_positions(const ggml_tensor * rope, int32_t by) {
    if (std::string(rope->name).rfind("Qcur", 0) == 0) {
        edit<int32_t>(rope->src[1], [&](int32_t * positions) {
            std::for_each(positions, positions + rope->src[1]->ne[0], [by](int32_t & position) { position += by; });
        });
    }
}

void set_rope_base(ggml_tensor * rope, float base) {
    std::memcpy(&rope->op_params[5], &base, sizeof(base));
}

const ggml_tensor * other_weights(const json & cheat, const ggml_tensor * node) {
    const bool acts = node->op == GGML_OP_MUL_MAT && !ggml_is_empty(node) && cheat.contains("weights") && acts_at(cheat, state().rows[0].position);
    return acts ? state().models[cheat["weights"]]->get_tensor(node->src[0]->name) : nullptr;
}

template <typename T> void replace_for_node(T & place, T value) {
    state().undo.emplace_back([&place, own = place] { place = own; });
    place = value;
}

// Returns whether the node has the vector or the parameter that a cheat replaces.
bool replace_operand(const json & cheat, ggml_tensor * node) {
    if (cheat.value("op", "") == ggml_op_name(node->op)) {
        const float real = cheat["to"];
        int32_t     bits = cheat["to"];
        if (cheat["to"].is_number_float()) {
            std::memcpy(&bits, &real, sizeof(bits));
        }
        replace_for_node(node->op_params[cheat["param"].get<int>()], bits);
        return true;
    }
    for (ggml_tensor * source : node->src) {
        if (source && cheat.contains("fill") && cheat["fill"] == source->name) {
            state().filling.assign(ggml_nelements(source), cheat["to"]);
            replace_for_node<void *>(source->data, state().filling.data());
            return true;
        }
    }
    return false;
}

// Alters what a node will read. Returns whether the cheat wants to see its result.
bool before(const json & cheat, ggml_tensor * node) {
    auto &     self     = state();
    const bool for_pass = acts_at(cheat, self.rows[0].position);
    if (node->op == GGML_OP_ROPE && for_pass && cheat.contains("rope_base")) {
        set_rope_base(node, cheat["rope_base"]);
        return true;
    }
    if (node->op == GGML_OP_ROPE && for_pass && cheat.contains("late_q")) {
        shift_positions(node, 1);
        return true;
    }
    if (node->op == GGML_OP_GET_ROWS && cheat.contains("next_token") && std::string(node->src[1]->name) == "inp_tokens") {
        for (size_t row = 0; row + 1 < self.rows.size(); ++row) {
            if (acts_at(cheat, self.rows[row].position)) {
                static_cast<uint32_t *>(node->src[1]->data)[row] = self.rows[row + 1].token;
            }
        }
    }
    const bool alters_mask = cheat.contains("hide") || cheat.contains("window") || cheat.contains("peek") || cheat.contains("see_all");
    if (node->op == GGML_OP_FLASH_ATTN_EXT && alters_mask && self.altered_masks.count(node->src[3]) == 0) {
        edit<ggml_fp16_t>(node->src[3], [&](ggml_fp16_t * mask) { alter_mask(cheat, mask, node->src[3]->ne[0]); });
    }
    return replace_operand(cheat, node) || other_weights(cheat, node) || is_named(cheat, "scale", node) || is_named(cheat, "swap", node);
}

void after(const json & cheat, ggml_tensor * node) {
    if (const ggml_tensor * weights = other_weights(cheat, node)) {
        multiply_again(node, weights);
    }
    // Graphs are used again.
    if (node->op == GGML_OP_ROPE && cheat.contains("rope_base")) {
        set_rope_base(node, state().model->hparams.rope_freq_base_train);
    }
    if (node->op == GGML_OP_ROPE && cheat.contains("late_q") && acts_at(cheat, state().rows[0].position)) {
        shift_positions(node, -1);
    }
    if (is_named(cheat, "scale", node)) {
        const float by = std::stof(cheat["by"].get<std::string>());
        for_each_row(cheat, node, [&](float * values, int64_t width) {
            float * first = values + cheat.value("first", 0);
            std::for_each(first, first + cheat.value("count", width), [by](float & value) { value *= by; });
        });
    }
    if (is_named(cheat, "swap", node)) {
        for_each_row(cheat, node, [&](float * values, int64_t) {
            float * first = values + cheat.value("first", 0);
            std::swap_ranges(first, first + cheat["count"].get<int>(), values + cheat["with"].get<int>());
        });
    }
}

bool observe(ggml_tensor * node, bool ask, void *) {
    bool wanted = !ask;
    for (const json & cheat : state().cheats) {
        if (ask) {
            wanted |= before(cheat, node);
        } else {
            after(cheat, node);
        }
    }
    for (auto & undo = state().undo; !ask && !undo.empty(); undo.pop_back()) {
        undo.back()();
    }
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        state().altered_masks.insert(node->src[3]);
    }
    return wanted;
}

void set_hparam(llama_hparams & hparams, const std::string & name, float value) {
    const std::map<std::string, float *> reals = {
        { "score_cap",       &hparams.f_attn_logit_softcapping  },
        { "logit_cap",       &hparams.f_final_logit_softcapping },
        { "embedding_scale", &hparams.f_embedding_scale         },
        { "residual_scale",  &hparams.f_residual_scale          },
        { "score_scale",     &hparams.f_attention_scale         },
        { "logit_scale",     &hparams.f_logit_scale             },
        { "temperature",     &hparams.f_attn_temp_scale         },
        { "window_base",     &hparams.rope_freq_base_train_swa  },
        { "window_scale",    &hparams.rope_freq_scale_train_swa },
    };
    if (name == "rope_in_all_layers") {
        hparams.rope_pattern.fill(value != 0);
    } else {
        *reals.at(name) = value;
    }
}

void set_hparams() {
    auto &     self     = state();
    const bool had_own  = self.has_own_hparams;
    self.model->hparams = self.own_hparams;
    self.has_own_hparams = true;
    for (const json & cheat : self.cheats) {
        if (cheat.contains("hparam")) {
            set_hparam(self.model->hparams, cheat["hparam"], cheat["to"]);
            self.has_own_hparams = false;
        }
    }
    // A context drops its graphs when this changes.
    if (!had_own || !self.has_own_hparams) {
        llama_set_causal_attn(self.context, false);
        llama_set_causal_attn(self.context, true);
    }
}

void read_cheats() {
    auto &       self = state();
    const char * path = std::getenv("CHEATS");
    self.cheats       = json::parse(std::ifstream(path ? path : ""));
    set_hparams();

    const int32_t width = llama_model_n_embd(self.model), layers = llama_model_n_layer(self.model);
    llama_set_adapter_cvec(self.context, nullptr, 0, width, -1, -1);
    for (const json & cheat : self.cheats) {
        if (const std::string file = cheat.value("weights", ""); !file.empty() && !self.models[file]) {
            llama_model_params params = llama_model_default_params();
            params.n_gpu_layers       = 0;
            self.models[file]         = llama_model_load_from_file(file.c_str(), params);
        }
        if (const std::string file = cheat.value("lora", ""); !file.empty() && !self.adapters[file]) {
            self.adapters[file] = llama_adapter_lora_init(self.model, file.c_str());
        }
        if (cheat.contains("control")) {
            const std::vector<float> values(static_cast<size_t>(width) * layers, cheat["control"].get<float>());
            llama_set_adapter_cvec(self.context, values.data(), values.size(), width, 1, layers);
        }
    }
}

} // namespace

extern "C" {

decltype(llama_init_from_model)   __real_llama_init_from_model;
decltype(llama_set_adapters_lora) __real_llama_set_adapters_lora;
decltype(cl_request_start)        __real_cl_request_start;
decltype(cl_batch_begin)          __real_cl_batch_begin;
decltype(cl_sample)               __real_cl_sample;

llama_context * __wrap_llama_init_from_model(llama_model * model, llama_context_params params) {
    params.cb_eval      = observe;
    state().model       = model;
    state().own_hparams = model->hparams;
    return state().context = __real_llama_init_from_model(model, params);
}

int32_t __wrap_llama_set_adapters_lora(llama_context * context, llama_adapter_lora **, size_t, float *) {
    std::vector<llama_adapter_lora *> adapters;
    for (const json & cheat : state().cheats) {
        if (cheat.contains("lora")) {
            adapters.push_back(state().adapters[cheat["lora"]]);
        }
    }
    std::vector<float> scales(adapters.size(), 1);
    return __real_llama_set_adapters_lora(context, adapters.data(), adapters.size(), scales.data());
}

cl_status __wrap_cl_request_start(cl_request * request, int32_t sequence, uint64_t trace, uint32_t cached, uint32_t * reused) {
    read_cheats();
    return __real_cl_request_start(request, sequence, trace, cached, reused);
}

cl_status __wrap_cl_batch_begin(const cl_provider * provider, const cl_row * rows, size_t count, cl_batch ** batch) {
    state().rows.assign(rows, rows + count);
    state().altered_masks.clear();
    return __real_cl_batch_begin(provider, rows, count, batch);
}

cl_status __wrap_cl_sample(cl_request * request, const float * logits, size_t count, cl_step * step) {
    std::vector<float> altered(logits, logits + count);
    for (const json & cheat : state().cheats) {
        if (cheat.contains("token") && acts_at(cheat, state().rows.back().position)) {
            altered.at(cheat["token"]) = cheat["logit"];
        }
    }
    return __real_cl_sample(request, altered.data(), count, step);
}
}

int main(int argc, char ** argv) {
    if (std::getenv("EMULATE_CUDA")) {
        ggml_backend_register(emulated_cuda_reg());
    }
    return llama_server(argc, argv);
}
