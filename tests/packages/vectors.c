// Verifies folders of vectors, and fails unless each verdict is Rust's, byte for byte. It needs no provider.
//
//   vectors FOLDER...

#include <commitllm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void) 0 : (fprintf(stderr, "%s: %s\n", #condition, cl_last_error()), exit(1)))

static cl_bytes load(const char * folder, const char * name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE * file = fopen(path, "rb");
    CHECK(file && fseek(file, 0, SEEK_END) == 0);
    const long size = ftell(file);
    CHECK(size >= 0);
    const cl_bytes bytes = { calloc((size_t) size + 1, 1), (size_t) size };
    CHECK(fseek(file, 0, SEEK_SET) == 0 && fread(bytes.data, 1, bytes.size, file) == bytes.size && fclose(file) == 0);
    return bytes;
}

int main(int argc, char ** argv) {
    enum { KEY, REQUEST, RESPONSE, TIME, CHALLENGE, OPENING, VERDICT, FILES };
    const char * names[] = { "key", "request", "response", "received_at", "challenge", "opening", "verdict" };
    for (int i = 1; i < argc; i++) {
        cl_bytes f[FILES];
        for (int n = 0; n < FILES; n++) {
            f[n] = load(argv[i], names[n]);
        }
        const cl_policy   policy   = { .size = sizeof policy, .allow_profile = "ggml-cuda" };
        const cl_exchange exchange = { sizeof exchange,  CL_ROUTE_CHAT,    f[REQUEST].data, f[REQUEST].size,
                                       f[RESPONSE].data, f[RESPONSE].size, strtoull((char *) f[TIME].data, NULL, 10) };
        cl_verifier * verifier = NULL;
        cl_verdict    verdict  = { 0 };
        CHECK(cl_verifier_from_key(f[KEY].data, f[KEY].size, &policy, &verifier) == CL_OK);
        CHECK(cl_verify(verifier, &exchange, f[CHALLENGE].data, f[CHALLENGE].size, f[OPENING].data, f[OPENING].size, &verdict) == CL_OK);
        CHECK(verdict.json.size == f[VERDICT].size && memcmp(verdict.json.data, f[VERDICT].data, f[VERDICT].size) == 0);
        puts(verdict.outcome == CL_VERIFIED ? "verified" : "rejected");
        cl_bytes_free(&verdict.json);
        cl_verifier_free(verifier);
        for (int n = 0; n < FILES; n++) {
            free(f[n].data);
        }
    }
}
