// Takes every handle of the ABI through its life, for Valgrind: a client calls a provider, which is freed before its
// audit. Every activation of the model is zero, so no engine is needed.
//
//   both-sides BLANK.gguf DIR

#include <commitllm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void) 0 : (fprintf(stderr, "%s: %s\n", #condition, cl_last_error()), exit(1)))
#define OK(call)         CHECK((call) == CL_OK)

enum { LAYERS = 5, WIDTH = 256, KV_WIDTH = 128, TOKENS = 32000 };

static const float zeros[TOKENS];

static void hook(const cl_provider * provider, const cl_batch * batch, const cl_row * rows, size_t count, const char * tensor) {
    cl_matmul matmul;
    OK(cl_find_matmul(provider, tensor, &matmul));
    OK(cl_trace_matmul(batch, matmul.layer, matmul.matrix, rows, count, zeros, count * 34 * (matmul.matrix == CL_MATRIX_DOWN ? 16 : 8)));
    if (matmul.wants_residual) {
        OK(cl_trace_residual(batch, matmul.layer, rows, count, zeros, count * WIDTH));
    }
}

static void evaluate(const cl_provider * provider, const cl_row * rows, size_t count) {
    const char * names[] = { "attn_q", "attn_output", "ffn_gate", "ffn_down" };
    cl_batch *   batch   = NULL;
    OK(cl_batch_begin(provider, rows, count, &batch));
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        for (int i = 0; i < 4; i++) {
            char tensor[64];
            snprintf(tensor, sizeof tensor, "blk.%u.%s.weight", layer, names[i]);
            hook(provider, batch, rows, count, tensor);
        }
        OK(cl_trace_attention(batch, layer, rows, count, (const void *) zeros, (const void *) zeros, count * KV_WIDTH));
    }
    hook(provider, batch, rows, count, "output.weight");
    OK(cl_batch_end(batch, true));
}

static void feed(cl_call * call, cl_bytes bytes) {
    cl_bytes passed;
    bool     wants_more;
    OK(cl_call_feed(call, bytes.data, bytes.size, &passed, &wants_more));
    cl_bytes_free(&passed);
    cl_bytes_free(&bytes);
}

// Greedy draws from logits of zero give token 0, so of the drafts 0 and 9 the first stands.
static void reply(const cl_provider * provider, cl_request * request, int32_t sequence, cl_call * call) {
    const cl_row drafted[] = { { sequence, 3, 0 }, { sequence, 4, 0 }, { sequence, 5, 9 } }, again = { sequence, 5, 0 };
    cl_step      step;
    uint32_t     granted;
    uint64_t     trace;
    for (int drawn = 0; drawn < 4; drawn++) {
        if (drawn % 2 == 1) {
            OK(cl_request_reserve(request, 3, &granted));
            evaluate(provider, drawn == 1 ? drafted : &again, drawn == 1 ? 3 : 1);
        }
        OK(cl_sample(request, zeros, TOKENS, &step));
        feed(call, step.chunk);
    }
    OK(cl_commit(request, "{}", &trace, &step.chunk));
    feed(call, step.chunk);
    cl_request_free(request);
}

struct source {
    cl_opening * opening;
    cl_bytes     piece;
    size_t       at;
};

static ptrdiff_t read_opening(void * user_data, uint8_t * buffer, size_t size) {
    struct source * source = user_data;
    if (source->at == source->piece.size) {
        cl_bytes_free(&source->piece);
        OK(cl_opening_next(source->opening, &source->piece));
        source->at = 0;
    }
    size = size < source->piece.size - source->at ? size : source->piece.size - source->at;
    memcpy(buffer, source->piece.data + source->at, size);
    source->at += size;
    return (ptrdiff_t) size;
}

static void serve(const char * model, const char * directory, cl_bytes body, cl_call * call) {
    // The size that this struct had in the first release.
    const cl_provider_config config = { .size = offsetof(cl_provider_config, ring_name), .model_path = model, .directory = directory, .ring_bytes = 4 << 20 };
    const cl_row  prompt[] = { { 0, 0, 5 }, { 0, 1, 6 }, { 0, 2, 7 } };
    cl_provider * provider = NULL;
    cl_request *  first = NULL, *second = NULL;
    uint32_t      number;
    cl_bytes      texts[3];
    OK(cl_provider_new(&config, &provider));
    OK(cl_request_new(provider, CL_ROUTE_COMPLETION, body.data, body.size, &first));
    OK(cl_request_choice(first, 1, &second));
    OK(cl_request_start(first, 0, 0, 0, &number));
    OK(cl_request_receipt_id(first, &texts[0]));
    evaluate(provider, prompt, 3);
    OK(cl_request_fork(second, 1, first));
    reply(provider, first, 0, call);
    reply(provider, second, 1, call);
    OK(cl_provider_describe(provider, &texts[1]));
    OK(cl_provider_metrics(provider, &texts[2]));
    OK(cl_provider_retry_after(provider, &number));
    for (int i = 0; i < 3; i++) {
        cl_bytes_free(&texts[i]);
    }
    cl_provider_free(provider);
}

static cl_answer post(const cl_desk * desk, const char * path, cl_bytes body) {
    cl_answer answer;
    OK(cl_desk_answer(desk, "POST", path, body.data, body.size, &answer));
    CHECK(answer.status == 200);
    cl_bytes_free(&answer.json);
    return answer;
}

int main(int argc, char ** argv) {
    CHECK(argc == 3);
    const char *           body   = "{\"prompt\": [5, 6, 7], \"max_tokens\": 4, \"n\": 2, \"temperature\": 0, \"stream\": true}";
    const cl_client_config config = { .size = sizeof config, .directory = argv[2], .audit_rate = 1, .level = CL_AUDIT_DEEP };
    cl_bytes               keys[2];
    cl_verifier *          verifier = NULL;
    cl_client *            client   = NULL;
    cl_call *              call     = NULL;
    cl_desk *              desk     = NULL;
    cl_action              action;
    bool                   is_stream;
    OK(cl_keygen_many(argv[1], 2, keys));
    CHECK(cl_verifier_from_key(keys[0].data, keys[0].size / 2, NULL, &verifier) == CL_ERROR_INVALID);
    OK(cl_verifier_from_key(keys[1].data, keys[1].size, NULL, &verifier));
    OK(cl_client_new(&config, &(cl_client_model){ "", verifier }, 1, &client));
    OK(cl_call_new(client, "POST", "http://provider/v1/completions", (const uint8_t *) body, strlen(body), &call, &action));
    cl_bytes_free(&keys[0]);
    cl_bytes_free(&keys[1]);
    cl_verifier_free(verifier);
    cl_client_free(client);

    OK(cl_call_head(call, 200, &is_stream));
    serve(argv[1], argv[2], action.body, call);
    cl_action_free(&action);
    OK(cl_call_end(call, NULL, &action));
    cl_action_free(&action);
    OK(cl_call_opening(call, NULL, NULL, "the link is down", &action));
    CHECK(is_stream && action.kind == CL_AUDIT);

    OK(cl_desk_from_directory(argv[2], &desk));
    struct source source = { post(desk, "/v1/commitllm/open", action.body).opening, { NULL, 0 }, 0 };
    cl_action_free(&action);
    OK(cl_call_opening(call, read_opening, &source, NULL, &action));
    CHECK(action.kind == CL_DELIVER);
    post(desk, "/v1/commitllm/release", action.release);
    printf("%.*s\n", (int) action.report.size, (const char *) action.report.data);

    cl_action_free(&action);
    cl_bytes_free(&source.piece);
    cl_opening_free(source.opening);
    cl_desk_free(desk);
    cl_call_free(call);
}
