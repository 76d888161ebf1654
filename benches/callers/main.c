// Takes the step that each line of input names on the vector in a folder, and prints the seconds that it took.

#include "../../tests/packages/vector.h"

#include <time.h>

static double now(void) {
    struct timespec time;
    CHECK(timespec_get(&time, TIME_UTC));
    return (double) time.tv_sec + 1e-9 * (double) time.tv_nsec;
}

int main(int argc, char ** argv) {
    CHECK(argc == 2);
    cl_bytes          f[FILES];
    const cl_exchange exchange = load_vector(argv[1], f);
    const cl_bytes    body     = load(argv[1], "body");
    cl_verifier *     verifier = NULL;
    CHECK(cl_verifier_from_key(f[KEY].data, f[KEY].size, NULL, &verifier) == CL_OK);

    for (char step[16]; fgets(step, sizeof step, stdin);) {
        const double  start   = now();
        cl_verifier * other   = NULL;
        cl_verdict    verdict = { 0 };
        cl_bytes      request = { 0 };
        if (!strcmp(step, "load\n")) {
            CHECK(cl_verifier_from_key(f[KEY].data, f[KEY].size, NULL, &other) == CL_OK);
        } else if (!strcmp(step, "prepare\n")) {
            CHECK(cl_prepare(verifier, CL_ROUTE_CHAT, body.data, body.size, &request) == CL_OK);
        } else if (!strcmp(step, "check\n")) {
            CHECK(cl_check(verifier, &exchange, &verdict) == CL_OK && verdict.outcome == CL_UNAUDITED);
        } else {
            CHECK(cl_verify(verifier, &exchange, f[CHALLENGE].data, f[CHALLENGE].size, f[OPENING].data, f[OPENING].size, &verdict) == CL_OK);
            CHECK(verdict.outcome == CL_VERIFIED);
        }
        cl_verifier_free(other);
        cl_bytes_free(&verdict.json);
        cl_bytes_free(&request);
        printf("%.9f\n", now() - start);
        fflush(stdout);
    }
    cl_verifier_free(verifier);
    free(body.data);
    for (int n = 0; n < FILES; n++) {
        free(f[n].data);
    }
}
