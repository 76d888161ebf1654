// Verifies folders of vectors, and fails unless each verdict is Rust's, byte for byte. It needs no provider.
//
//   vectors FOLDER...

#include "vector.h"

int main(int argc, char ** argv) {
    for (int i = 1; i < argc; i++) {
        cl_bytes          f[FILES];
        const cl_exchange exchange = load_vector(argv[i], f);
        const cl_policy   policy   = { .size = sizeof policy, .allow_profile = "ggml-cuda" };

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
