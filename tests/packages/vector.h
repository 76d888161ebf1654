// Reads the folder of a vector.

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

enum { KEY, REQUEST, RESPONSE, TIME, CHALLENGE, OPENING, VERDICT, FILES };

// The exchange points into the files.
static cl_exchange load_vector(const char * folder, cl_bytes f[FILES]) {
    const char * names[] = { "key", "request", "response", "received_at", "challenge", "opening", "verdict" };
    for (int n = 0; n < FILES; n++) {
        f[n] = load(folder, names[n]);
    }
    return (cl_exchange) { sizeof(cl_exchange), CL_ROUTE_CHAT,    f[REQUEST].data, f[REQUEST].size,
                           f[RESPONSE].data,    f[RESPONSE].size, strtoull((char *) f[TIME].data, NULL, 10) };
}
