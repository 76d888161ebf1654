// A whole inference server for W8A8 `llama` checkpoints, with receipts. It has no ggml and no tokenizer: commitllm.h
// gives it each prompt, draws each token and writes each response. docs/integrating.md walks through it.
//
//   w8a8-engine CHECKPOINT STATE PORT [CLAIMED]
//
// It listens on loopback. CLAIMED makes it cheat, by naming another checkpoint than the one that it runs.

#include "commitllm.h"

#include <cpp-httplib/httplib.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace {

using json   = nlohmann::json;
using floats = std::vector<float>;

struct failure : std::runtime_error {
    failure(const char * message, int http_status) : std::runtime_error(message), http_status(http_status) {}

    int http_status;
};

void check(cl_status status) {
    if (status != CL_OK) {
        const std::map<cl_status, int> codes = {
            { CL_ERROR_INVALID, 400 }, { CL_ERROR_UNSUPPORTED, 400 }, { CL_ERROR_NOT_FOUND, 404 }, { CL_ERROR_BUSY, 503 },
        };
        throw failure(cl_last_error(), codes.count(status) != 0 ? codes.at(status) : 500);
    }
}

std::string take(cl_bytes & bytes) {
    std::string text(bytes.data, bytes.data + bytes.size);
    cl_bytes_free(&bytes);
    return text;
}

float widen(uint16_t bfloat) {
    const uint32_t bits  = uint32_t{ bfloat } << 16;
    float          value = 0;
    std::memcpy(&value, &bits, sizeof(value));
    return value;
}

uint16_t narrow(float value) {
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Tensors by name: the codes of each projection, and all else widened from bfloat16.
struct checkpoint {
    json                                       config;
    std::map<std::string, std::vector<int8_t>> codes;
    std::map<std::string, floats>              reals;

    explicit checkpoint(const std::filesystem::path & folder) : config(json::parse(std::ifstream(folder / "config.json"))) {
        for (const auto & file : std::filesystem::directory_iterator(folder)) {
            if (file.path().extension() == ".safetensors") {
                read(std::ifstream(file.path(), std::ios::binary));
            }
        }
    }

    template <typename T> static std::vector<T> read_at(std::ifstream & file, uint64_t start, uint64_t end) {
        std::vector<T> items((end - start) / sizeof(T));
        file.seekg(static_cast<std::streamoff>(start)).read(reinterpret_cast<char *>(items.data()), static_cast<std::streamsize>(end - start));
        return items;
    }

    void read(std::ifstream file) {
        file.exceptions(std::ios::failbit);
        const uint64_t data  = 8 + read_at<uint64_t>(file, 0, 8)[0];
        json           table = json::parse(read_at<char>(file, 8, data));
        table.erase("__metadata__");
        for (const auto & [name, tensor] : table.items()) {
            const std::array<uint64_t, 2> offsets = tensor["data_offsets"];
            if (tensor["dtype"] == "I8") {
                codes[name] = read_at<int8_t>(file, data + offsets[0], data + offsets[1]);
            } else if (tensor["dtype"] == "BF16") {
                const auto bits = read_at<uint16_t>(file, data + offsets[0], data + offsets[1]);
                std::transform(bits.begin(), bits.end(), std::back_inserter(reals[name]), widen);
            } else {
                throw std::runtime_error("this engine reads only I8 and BF16 tensors, and " + name + " is neither");
            }
        }
    }
};

// The length is a multiple of 8.
float dot(const float * a, const float * b, size_t length) {
    std::array<float, 8> lanes = {};
    for (size_t i = 0; i < length; i += 8) {
        for (size_t lane = 0; lane < 8; ++lane) {
            lanes[lane] += a[i + lane] * b[i + lane];
        }
    }
    return ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
}

// One sequence, a position at a time. The lines that start with check() are all that tracing adds.
class transformer {
public:
    explicit transformer(const checkpoint & model) :
        model(model), width(model.config["hidden_size"]), heads(model.config["num_attention_heads"]),
        kv_heads(model.config.value("num_key_value_heads", heads)), head_size(model.config.value("head_dim", width / heads)),
        cache(model.config["num_hidden_layers"].get<size_t>()) {}

    // Returns the logits if they are wanted.
    floats forward(const cl_batch * traced, cl_row next, bool wants_logits) {
        batch = traced;
        row   = next;

        const floats & table     = model.reals.at("model.embed_tokens.weight");
        const float *  embedding = &table.at(row.token * width);
        floats         residual(embedding, embedding + width);
        for (layer = 0; layer < cache.size(); ++layer) {
            check(cl_trace_residual(batch, layer, &row, 1, residual.data(), width));

            const auto input = quantise(CL_MATRIX_Q, norm(residual, in_layer("input_layernorm")));
            const floats q = rope(multiply("self_attn.q_proj", input));
            const floats k = rope(multiply("self_attn.k_proj", input));
            const floats v = multiply("self_attn.v_proj", input);
            check(cl_trace_cache(batch, layer, &row, 1, k.data(), k.size() * sizeof(float), v.data(), v.size() * sizeof(float)));
            cache[layer].push_back({ k, v });
            if (layer + 1 == cache.size() && !wants_logits) {
                return {};
            }
            add(residual, multiply("self_attn.o_proj", quantise(CL_MATRIX_OUT, attend(q))));

            const auto   fed  = quantise(CL_MATRIX_GATE, norm(residual, in_layer("post_attention_layernorm")));
            const floats up   = multiply("mlp.up_proj", fed);
            floats       gate = multiply("mlp.gate_proj", fed);
            std::transform(gate.begin(), gate.end(), up.begin(), gate.begin(), [](float g, float u) { return g / (1 + std::exp(-g)) * u; });
            add(residual, multiply("mlp.down_proj", quantise(CL_MATRIX_DOWN, gate)));
        }
        check(cl_trace_residual(batch, layer, &row, 1, residual.data(), width));
        const auto own_head = model.reals.find("lm_head.weight");
        return head(own_head == model.reals.end() ? table : own_head->second, norm(residual, "model.norm"));
    }

private:
    // As CL_INPUT_I8 has it: the scale, then the codes.
    using quantised = std::vector<int8_t>;

    std::string in_layer(const std::string & module) const { return "model.layers." + std::to_string(layer) + "." + module; }

    static void add(floats & residual, const floats & update) {
        std::transform(residual.begin(), residual.end(), update.begin(), residual.begin(), std::plus<>());
    }

    floats norm(floats values, const std::string & module) const {
        double squares = 0;
        for (const float value : values) {
            squares += value * value;
        }
        const float    scale   = 1 / std::sqrt(static_cast<float>(squares / static_cast<double>(width)) + model.config["rms_norm_eps"].get<float>());
        const floats & weights = model.reals.at(module + ".weight");
        std::transform(values.begin(), values.end(), weights.begin(), values.begin(), [scale](float x, float w) { return x * scale * w; });
        return values;
    }

    // The hook gets the very codes that the kernel will.
    quantised quantise(uint32_t matrix, const floats & values) const {
        float peak = 0;
        for (const float value : values) {
            peak = std::max(peak, std::abs(value));
        }
        const float scale = peak / 127;
        quantised   input(sizeof(scale));
        std::memcpy(input.data(), &scale, sizeof(scale));
        for (const float value : values) {
            input.push_back(static_cast<int8_t>(scale == 0 ? 0 : std::lrint(value / scale)));
        }
        check(cl_trace_matmul(batch, layer, matrix, &row, 1, input.data(), input.size()));
        return input;
    }

    floats multiply(const std::string & module, const quantised & input) const {
        float scale = 0;
        std::memcpy(&scale, input.data(), sizeof(scale));
        const int8_t * weights = model.codes.at(in_layer(module) + ".weight").data();
        floats         output  = model.reals.at(in_layer(module) + ".weight_scale");
        const size_t   columns = input.size() - sizeof(scale);
        for (float & value : output) {
            // An audit's exact products are these sums.
            int32_t sum = 0;
            for (size_t i = 0; i < columns; ++i) {
                sum += weights[i] * input[sizeof(scale) + i];
            }
            value *= static_cast<float>(sum) * scale;
            weights += columns;
        }
        return output;
    }

    // A BF16 matrix takes its input as BF16.
    floats head(const floats & weights, floats input) const {
        std::vector<uint16_t> bits(width);
        std::transform(input.begin(), input.end(), bits.begin(), narrow);
        check(cl_trace_matmul(batch, layer, CL_MATRIX_HEAD, &row, 1, bits.data(), width * sizeof(uint16_t)));
        std::transform(bits.begin(), bits.end(), input.begin(), widen);
        floats logits(weights.size() / width);
        for (size_t token = 0; token < logits.size(); ++token) {
            logits[token] = dot(&weights[token * width], input.data(), width);
        }
        return logits;
    }

    // What Llama 3 divides a pair's angle by.
    float rope_factor(size_t pair, double base) const {
        const json scaling = model.config.value("rope_scaling", json());
        if (scaling.is_null()) {
            return 1;
        }
        const double low = scaling["low_freq_factor"], high = scaling["high_freq_factor"], factor = scaling["factor"];
        const double wave = 2 * M_PI * std::pow(base, 2 * static_cast<double>(pair) / static_cast<double>(head_size));
        const double kept = std::clamp((scaling["original_max_position_embeddings"].get<double>() / wave - low) / (high - low), 0.0, 1.0);
        return static_cast<float>(1 / ((1 - kept) / factor + kept));
    }

    // The angles must be formed just so.
    floats rope(floats values) const {
        const float  base  = model.config.value("rope_theta", 10000.0F);
        const float  step  = std::pow(base, -2 / static_cast<float>(head_size));
        const size_t pairs = head_size / 2;
        auto         theta = static_cast<float>(row.position);
        for (size_t pair = 0; pair < pairs; ++pair, theta *= step) {
            const float angle = theta / rope_factor(pair, base), sin = std::sin(angle), cos = std::cos(angle);
            for (size_t i = pair; i < values.size(); i += head_size) {
                const float x = values[i], y = values[i + pairs];
                values[i]         = x * cos - y * sin;
                values[i + pairs] = x * sin + y * cos;
            }
        }
        return values;
    }

    floats attend(const floats & q) const {
        floats output(q.size());
        for (size_t head = 0; head < heads; ++head) {
            const size_t own = head * head_size, shared = head / (heads / kv_heads) * head_size;
            floats       scores;
            for (const auto & [k, v] : cache[layer]) {
                scores.push_back(dot(&q[own], &k[shared], head_size) / std::sqrt(static_cast<float>(head_size)));
            }
            const float best  = *std::max_element(scores.begin(), scores.end());
            float       total = 0;
            for (float & score : scores) {
                score = std::exp(score - best);
                total += score;
            }
            for (size_t position = 0; position < scores.size(); ++position) {
                for (size_t i = 0; i < head_size; ++i) {
                    output[own + i] += scores[position] / total * cache[layer][position][1][shared + i];
                }
            }
        }
        return output;
    }

    const checkpoint & model;
    size_t             width, heads, kv_heads, head_size;

    // K and V, by layer and position.
    std::vector<std::vector<std::array<floats, 2>>> cache;

    const cl_batch * batch = nullptr;
    cl_row           row   = {};
    uint32_t         layer = 0;
};

// Generates one choice, and returns its part of the response.
std::string generate(const cl_provider * provider, const checkpoint & model, cl_request * request) {
    cl_request_info info   = {};
    uint32_t        reused = 0;
    check(cl_request_describe(request, &info));
    check(cl_request_start(request, 0, 0, 0, &reused));

    transformer           sequence(model);
    std::vector<uint32_t> tokens(info.prompt, info.prompt + info.prompt_length);
    std::string           response;
    cl_step               step = {};
    for (uint32_t position = 0; !step.done; ++position) {
        const cl_row row   = { 0, position, tokens[position] };
        cl_batch *   batch = nullptr;
        check(cl_batch_begin(provider, &row, 1, &batch));
        std::unique_ptr<cl_batch, void (*)(cl_batch *)> unless_done(batch, [](cl_batch * failed) { cl_batch_end(failed, false); });
        const floats logits = sequence.forward(batch, row, position + 1 == tokens.size());
        check(cl_batch_end(unless_done.release(), true));

        if (!logits.empty()) {
            check(cl_sample(request, logits.data(), logits.size(), &step));
            response += take(step.chunk);
            tokens.push_back(step.token);
        }
    }
    uint64_t trace = 0;
    cl_bytes rest  = {};
    check(cl_commit(request, nullptr, &trace, &rest));
    return response + take(rest);
}

const uint8_t * bytes_of(const std::string & text) {
    return reinterpret_cast<const uint8_t *>(text.data());
}

void answer(const cl_provider * provider, const checkpoint & model, uint32_t route, const std::string & body, httplib::Response & out) {
    using owned = std::unique_ptr<cl_request, decltype(&cl_request_free)>;

    cl_request * request = nullptr;
    check(cl_request_new(provider, route, bytes_of(body), body.size(), &request));
    if (!request) {
        throw failure("this engine serves only requests that ask for a receipt", 400);
    }
    cl_request_info info = {};
    check(cl_request_describe(request, &info));
    std::vector<owned> choices;
    choices.emplace_back(request, cl_request_free);
    for (uint32_t index = 1; index < info.choices; ++index) {
        check(cl_request_choice(choices[0].get(), index, &request));
        choices.emplace_back(request, cl_request_free);
    }

    static std::mutex      the_sequence;
    const std::scoped_lock lock(the_sequence);
    std::string            response;
    for (owned & waiting : choices) {
        // Freeing a choice frees its sequence for the next.
        const owned choice = std::move(waiting);
        response += generate(provider, model, choice.get());
    }
    out.set_content(response, info.stream ? "text/event-stream" : "application/json");
}

void open(const cl_provider * provider, const std::string & body, httplib::Response & out) {
    cl_opening * opening = nullptr;
    check(cl_open(provider, bytes_of(body), body.size(), &opening));
    const auto send_piece = [opening](size_t, httplib::DataSink & sink) {
        cl_bytes piece = {};
        if (cl_opening_next(opening, &piece) != CL_OK) {
            return false;
        }
        const std::string bytes = take(piece);
        if (bytes.empty()) {
            sink.done();
            return true;
        }
        return sink.write(bytes.data(), bytes.size());
    };
    out.set_chunked_content_provider("application/octet-stream", send_piece, [opening](bool) { cl_opening_free(opening); });
}

void serve(const cl_provider * provider, const checkpoint & model, int port) {
    using in = const httplib::Request &;

    httplib::Server server;
    server.Get("/health", [](in, httplib::Response & out) { out.set_content("{}", "application/json"); });
    server.Post("/v1/chat/completions", [&](in request, httplib::Response & out) { answer(provider, model, CL_ROUTE_CHAT, request.body, out); });
    server.Post("/v1/completions", [&](in request, httplib::Response & out) { answer(provider, model, CL_ROUTE_COMPLETION, request.body, out); });
    server.Post("/v1/commitllm/open", [&](in request, httplib::Response & out) { open(provider, request.body, out); });
    server.set_exception_handler([](in, httplib::Response & out, const std::exception_ptr & thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const std::exception & error) {
            const auto * known = dynamic_cast<const failure *>(&error);
            out.status         = known ? known->http_status : 500;
            out.set_content(json{ { "error", { { "message", error.what() } } } }.dump(), "application/json");
        }
    });

    const int bound = port == 0 ? server.bind_to_any_port("127.0.0.1") : server.bind_to_port("127.0.0.1", port) ? port : -1;
    if (bound < 0) {
        throw std::runtime_error("cannot listen on port " + std::to_string(port));
    }
    std::cerr << "listening on http://127.0.0.1:" + std::to_string(bound) + "\n";
    server.listen_after_bind();
}

} // namespace

int main(int argc, char ** argv) try {
    if (argc != 4 && argc != 5) {
        throw std::runtime_error("usage: w8a8-engine CHECKPOINT STATE PORT [CLAIMED]");
    }
    cl_provider_config config = {};
    config.size       = sizeof(config);
    config.model_path = argv[argc == 5 ? 4 : 1];
    config.directory  = argv[2];
    config.ring_bytes = uint64_t{ 512 } << 20;
    config.kv_type    = "f32";

    cl_provider * provider = nullptr;
    check(cl_provider_new(&config, &provider));
    serve(provider, checkpoint(argv[1]), std::stoi(argv[3]));
    cl_provider_free(provider);
} catch (const std::exception & error) {
    std::cerr << error.what() << '\n';
    return 1;
}
