// A ggml back end that stands in for CUDA on machines without a GPU. It is a device with its own memory, computes as
// the CUDA kernels do, and records through the same capture code.

#pragma once

#include "commitllm-capture.h"
#include "ggml-backend.h"

#include <vector>

ggml_backend_reg_t emulated_cuda_reg();

namespace emulated {

// A matmul's quantised input, in the memory layout of the kernel that was chosen.
struct quantised_input {
    ggml_commitllm_layout layout;
    std::vector<uint32_t> words;
};

quantised_input mul_mat(ggml_tensor * node);
void            rms_norm(ggml_tensor * node);
void            swiglu(ggml_tensor * node);
void            rope(ggml_tensor * node);
void            flash_attention(ggml_tensor * node);

} // namespace emulated
