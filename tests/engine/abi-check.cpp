// Runs the whole protocol through commitllm.h and libllama alone, without the server, beside an untraced context
// whose logits must be the same bit for bit. Prints one verdict a line.
//
//   abi-check MODEL.gguf DIR

#include "commitllm.h"
#include "llama-commitllm.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <string>
#include <vector>

#define CHECK(condition) check(condition, #condition)
#define OK(call)         CHECK((call) == CL_OK)

namespace {

void check(bool holds, const char * what) {
    if (!holds) {
        fprintf(stderr, "failed: %s\nlast error: %s\n", what, cl_last_error());
        std::exit(1);
    }
}

const uint8_t * bytes(const std::string & text) {
    return reinterpret_cast<const uint8_t *>(text.data());
}

std::string take(cl_bytes & owned) {
    std::string text(reinterpret_cast<const char *>(owned.data), owned.size);
    cl_bytes_free(&owned);
    return text;
}

bool fails(cl_status status, cl_status expected, const char * cause) {
    return status == expected && strstr(cl_last_error(), cause) != nullptr;
}

void evaluate(llama_context * context, const std::vector<llama_token> & tokens) {
    llama_batch_ext * batch    = llama_batch_ext_init(context);
    llama_pos         position = llama_memory_seq_pos_max(llama_get_memory(context), 0);
    int32_t           row      = 0;
    for (const llama_token token : tokens) {
        row = llama_batch_ext_add_token(batch, 0, token);
        llama_batch_ext_set_pos(batch, row, &++position);
    }
    llama_batch_ext_set_output_logits(batch, row, true);
    CHECK(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0);
    llama_batch_ext_free(batch);
}

// Returns the response body.
std::string generate(llama_model * model, cl_provider * provider, const std::string & body, llama_flash_attn_type flash) {
    llama_context_params params = llama_context_default_params();
    params.flash_attn_type      = flash;
    params.n_ubatch             = 24; // so that the prompt takes several
    params.n_threads = params.n_threads_batch = 2;
    llama_context * traced = llama_init_from_model(model, params);
    llama_context * plain  = llama_init_from_model(model, params);
    CHECK(llama_set_commitllm(traced, provider) == nullptr);

    cl_request *    request = nullptr;
    cl_request_info info    = {};
    uint32_t        reused  = 1;
    OK(cl_request_new(provider, CL_ROUTE_CHAT, bytes(body), body.size(), &request));
    OK(cl_request_describe(request, &info));
    OK(cl_request_start(request, 0, 0, 0, &reused));
    CHECK(reused == 0);

    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<llama_token> tokens(info.prompt, info.prompt + info.prompt_length);
    std::string response;
    uint64_t    trace = 0;
    cl_bytes    rest  = {};
    for (cl_step step = {}; !step.done; tokens = { static_cast<llama_token>(step.token) }) {
        CHECK(fails(cl_commit(request, nullptr, &trace, &rest), CL_ERROR_INVALID, "not over"));
        for (llama_context * context : { traced, plain }) {
            evaluate(context, tokens);
        }
        const void * with    = llama_get_logits_ith(traced, -1);
        const void * without = llama_get_logits_ith(plain, -1);
        CHECK(memcmp(with, without, vocabulary * sizeof(float)) == 0);
        OK(cl_sample(request, static_cast<const float *>(with), vocabulary, &step));
        response += take(step.chunk);
    }
    OK(cl_commit(request, nullptr, &trace, &rest));
    cl_request_free(request);
    llama_free(traced);
    llama_free(plain);
    return response + take(rest);
}

std::string answer(const cl_provider * provider, const std::string & challenge) {
    cl_opening * opening = nullptr;
    OK(cl_open(provider, bytes(challenge), challenge.size(), &opening));
    std::string whole;
    for (size_t before = 1; whole.size() != before;) {
        cl_bytes piece = {};
        OK(cl_opening_next(opening, &piece));
        before = whole.size();
        whole += take(piece);
    }
    cl_opening_free(opening);
    return whole;
}

ptrdiff_t read_in_pieces(void * user_data, uint8_t * buffer, size_t size) {
    auto &       rest  = *static_cast<std::string_view *>(user_data);
    const size_t count = rest.copy(reinterpret_cast<char *>(buffer), std::min<size_t>(size, 1000));
    rest.remove_prefix(count);
    return static_cast<ptrdiff_t>(count);
}

void report(cl_verdict & verdict, cl_outcome expected) {
    puts(take(verdict.json).c_str());
    CHECK(verdict.outcome == expected);
}

void audit(const cl_provider * provider, const cl_verifier * verifier, const cl_exchange & exchange, uint32_t level) {
    cl_verdict verdict = {};
    cl_bytes   drawn   = {};
    OK(cl_challenge(verifier, &exchange, level, 0, 0, &drawn));
    const std::string challenge = take(drawn);
    const std::string opening   = answer(provider, challenge);

    OK(cl_verify(verifier, &exchange, bytes(challenge), challenge.size(), bytes(opening), opening.size(), &verdict));
    report(verdict, CL_VERIFIED);
    std::string_view rest = opening;
    OK(cl_verify_stream(verifier, &exchange, bytes(challenge), challenge.size(), read_in_pieces, &rest, &verdict));
    report(verdict, CL_VERIFIED);
    OK(cl_verify(verifier, &exchange, bytes(challenge), challenge.size(), nullptr, 0, &verdict));
    report(verdict, CL_REJECTED);
}

void pass_bad_arguments(const cl_provider * provider, const cl_verifier * verifier) {
    const std::string  body     = R"({"messages": [{"role": "user", "content": "Hi"}]})";
    cl_provider_config config   = {};
    cl_provider *      other    = nullptr;
    cl_verifier *      unloaded = nullptr;
    cl_request *       request  = nullptr;
    cl_opening *       opening  = nullptr;
    cl_bytes           out      = {};

    CHECK(fails(cl_provider_new(nullptr, &other), CL_ERROR_ARGUMENT, "`config` is null"));
    CHECK(fails(cl_provider_new(&config, &other), CL_ERROR_ARGUMENT, "`config.size` is 0"));
    config.size = sizeof(config);
    CHECK(fails(cl_provider_new(&config, &other), CL_ERROR_ARGUMENT, "`model_path` is null"));
    CHECK(fails(cl_keygen("no-such.gguf", &out), CL_ERROR_FAILED, "no-such.gguf"));
    CHECK(fails(cl_keygen("no-such.gguf", nullptr), CL_ERROR_ARGUMENT, "output"));
    CHECK(fails(cl_verifier_from_key(bytes(body), body.size(), nullptr, &unloaded), CL_ERROR_INVALID, "expected a verifier key"));
    CHECK(fails(cl_prepare(verifier, 99, bytes(body), body.size(), &out), CL_ERROR_ARGUMENT, "`route`"));
    CHECK(fails(cl_prepare(verifier, CL_ROUTE_CHAT, bytes(body), SIZE_MAX, &out), CL_ERROR_ARGUMENT, "impossible"));
    CHECK(fails(cl_open(provider, bytes(body), body.size(), &opening), CL_ERROR_INVALID, "not a challenge"));
    CHECK(fails(cl_trace_records(nullptr, 0, CL_MATRIX_Q, nullptr, 0, nullptr, 0), CL_ERROR_ARGUMENT, "`batch` is null"));
    CHECK(fails(cl_trace_residual(nullptr, 0, nullptr, 0, nullptr, 0), CL_ERROR_ARGUMENT, "`batch` is null"));
    OK(cl_request_new(provider, CL_ROUTE_CHAT, bytes(body), body.size(), &request));
    CHECK(!other && !unloaded && !request && !opening && !out.data);

    cl_provider_free(nullptr);
    cl_bytes_free(&out);
}

} // namespace

int main(int argc, char ** argv) {
    CHECK(argc == 3);
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    CHECK(model != nullptr);

    cl_provider_config config = {};
    config.size               = sizeof(config);
    config.model_path         = argv[1];
    config.directory          = argv[2];
    config.ring_bytes         = uint64_t{ 256 } << 20;
    cl_provider * provider    = nullptr;
    OK(cl_provider_new(&config, &provider));

    cl_bytes      key          = {};
    cl_verifier * with_key     = nullptr;
    cl_verifier * with_weights = nullptr;
    OK(cl_keygen(argv[1], &key));
    OK(cl_verifier_from_key(key.data, key.size, nullptr, &with_key));
    // A policy of the first release ends before its last field, which must then go unread.
    cl_policy policy     = {};
    policy.size          = sizeof(policy);
    policy.allow_kv_type = "q3";
    CHECK(fails(cl_verifier_from_key(key.data, key.size, &policy, &with_weights), CL_ERROR_UNSUPPORTED, "a KV cache of type \"q3\""));
    policy.size = offsetof(cl_policy, allow_kv_type);
    OK(cl_verifier_from_model(argv[1], &policy, &with_weights));
    cl_bytes_free(&key);
    pass_bad_arguments(provider, with_key);

    for (const auto flash : { LLAMA_FLASH_ATTN_TYPE_ENABLED, LLAMA_FLASH_ATTN_TYPE_DISABLED }) {
        const std::string body = R"({"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 8, "stream": true})";
        cl_bytes prepared = {};
        OK(cl_prepare(with_key, CL_ROUTE_CHAT, bytes(body), body.size(), &prepared));
        const std::string request  = take(prepared);
        const std::string response = generate(model, provider, request, flash);

        const cl_exchange exchange = { sizeof(exchange), CL_ROUTE_CHAT,   bytes(request), request.size(),
                                       bytes(response),  response.size(), static_cast<uint64_t>(time(nullptr)) };
        cl_verdict verdict = {};
        OK(cl_check(with_key, &exchange, &verdict));
        report(verdict, CL_UNAUDITED);
        audit(provider, with_key, exchange, CL_AUDIT_ROUTINE);
        audit(provider, with_weights, exchange, CL_AUDIT_FULL);
    }

    cl_verifier_free(with_key);
    cl_verifier_free(with_weights);
    cl_provider_free(provider);
    llama_model_free(model);
}
