// The arithmetic of CUDA's three kernels for quantised weights: MMVQ, few-row MMQ and MMQ.

#define GGML_COMMON_DECL_CPP
#include "emulated-cuda.h"
#include "emulated-math.h"
#include "ggml-common.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace emulated {
namespace {

// 32 weights: scale · code − offset, with a scale for each half. Kernels fold `bias` into the codes or the offset.
struct weight_block {
    std::array<int16_t, 32> codes;
    std::array<float, 2>    scales;
    float                   offset;
    int                     bias;
};

struct input_block {
    std::array<int16_t, 32> codes;
    std::array<int, 2>      totals;
    float                   scale;
    float                   sum;
};

float half_at(const uint8_t * bytes) {
    return bits_as<_Float16>(static_cast<uint16_t>(bytes[0] | bytes[1] << 8));
}

weight_block unpack(ggml_type type, const uint8_t * row, int64_t index) {
    const int64_t   per_block = ggml_blck_size(type) / 32;
    const uint8_t * bytes     = row + index / per_block * ggml_type_size(type);
    const int       run       = index % per_block;

    weight_block block = { {}, { half_at(bytes), half_at(bytes) }, 0, 0 };
    const auto   fill  = [&](auto code) {
        for (int i = 0; i < 32; ++i) {
            block.codes[i] = code(i);
        }
    };
    if (type == GGML_TYPE_Q8_0) {
        fill([&](int i) { return (bytes[2 + i] ^ 128) - 128; });
    } else if (type == GGML_TYPE_Q4_0) {
        fill([&](int i) { return bytes[2 + i % 16] >> i / 16 * 4 & 15; });
        block.bias = 8;
    } else if (type == GGML_TYPE_Q5_0) {
        fill([&](int i) { return (bytes[6 + i % 16] >> i / 16 * 4 & 15) | (bytes[2 + i / 8] >> i % 8 & 1) << 4; });
        block.bias = 16;
    } else if (type == GGML_TYPE_Q6_K) {
        const int low = run / 4 * 64 + run % 2 * 32, high = 128 + run / 4 * 32;
        fill([&](int i) { return ((bytes[low + i] >> run % 4 / 2 * 4 & 15) | (bytes[high + i] >> run % 4 * 2 & 3) << 4) - 32; });
        for (int part = 0; part < 2; ++part) {
            block.scales[part] = half_at(bytes + 208) * static_cast<int8_t>(bytes[192 + 2 * run + part]);
        }
    } else {
        GGML_ASSERT(type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K);
        const int  low = (type == GGML_TYPE_Q5_K ? 48 : 16) + run / 2 * 32, fifth = type == GGML_TYPE_Q5_K;
        const auto factor = [&](int which) {
            const int own = bytes[4 + 4 * which + run % 4];
            return run < 4 ? own & 63 : (bytes[12 + run % 4] >> 4 * which & 15) | own >> 6 << 4;
        };
        fill([&](int i) { return (bytes[low + i] >> run % 2 * 4 & 15) | (bytes[16 + i] >> run & fifth) << 4; });
        block.scales.fill(half_at(bytes) * factor(0));
        block.offset = half_at(bytes + 2) * factor(1);
    }
    return block;
}

// As on Hopper, except that the few-row kernel also takes rows as short as the test models'.
ggml_commitllm_layout choose_kernel(ggml_type type, int64_t columns, int64_t rows) {
    const int fewest = type == GGML_TYPE_Q5_K ? 3 : type == GGML_TYPE_Q8_0 ? 5 : ggml_blck_size(type) == QK_K ? 4 : INT32_MAX;
    if (columns % QK_K == 0 && fewest <= rows && rows <= 24) {
        return GGML_COMMITLLM_MMQ_FEW;
    }
    return rows <= 8 ? GGML_COMMITLLM_MMVQ : GGML_COMMITLLM_MMQ;
}

input_block quantise(const float * x, bool for_mmvq) {
    const float peak    = std::accumulate(x, x + 32, 0.0F, [](float most, float value) { return std::max(most, std::abs(value)); });
    const float inverse = divide(127, peak);

    input_block block = { {}, {}, for_mmvq ? divide(peak, 127) : divide(1, inverse), 0 };
    for (int i = 0; i < 32 && peak > 0; ++i) {
        block.codes[i] = static_cast<int16_t>(std::round(for_mmvq ? divide(x[i], block.scale) : x[i] * inverse));
        block.totals[i / 16] += block.codes[i];
    }
    block.sum = block.scale * static_cast<float>(block.totals[0] + block.totals[1]);
    return block;
}

// Writes element `column` of a row where the kernel's quantiser does, and its block's scales with the first.
void store(quantised_input & input, int64_t rows, int64_t columns, int64_t row, int64_t column, int8_t code, uint32_t scales) {
    int64_t code_at = 0, scales_at = 0;
    if (input.layout == GGML_COMMITLLM_MMVQ) {
        scales_at = (row * GGML_PAD(columns, 512) + column) / 32 * static_cast<int64_t>(sizeof(block_q8_1));
        code_at   = scales_at + 4 + column % 32;
    } else if (input.layout == GGML_COMMITLLM_MMQ) {
        const int64_t block = (column / 128 * rows + row) * 144;
        scales_at           = block + column % 128 / 32 * 4;
        code_at             = block + 16 + column % 128;
    } else {
        // In units of 16 bytes: four fragments for each of 32 lanes, then the scales.
        const int64_t group = (column / QK_K * ((rows + 7) / 8) + row / 8) * 144, run = column % QK_K / 32, lane = row % 8 * 4 + column % 16 / 4;
        scales_at           = (group + 128 + row % 8 / 2 * 4 + run / 2) * 16 + (run % 2 * 2 + row % 2) * 4;
        code_at             = (group + run / 2 * 32 + lane) * 16 + (run % 2 * 2 + column % 32 / 16) * 4 + column % 4;
    }
    auto * bytes = reinterpret_cast<char *>(input.words.data());
    std::memcpy(bytes + code_at, &code, 1);
    std::memcpy(bytes + scales_at, &scales, 4);
}

int dot(const int16_t * a, const int16_t * b, int count) {
    return std::inner_product(a, a + count, b, 0);
}

// Each thread of a warp sums every 32nd half block.
float mmvq(const std::vector<weight_block> & row, const input_block * x) {
    std::array<float, 32> lanes = {};
    for (size_t i = 0; i < 2 * row.size(); ++i) {
        const auto & w       = row[i / 2];
        const auto & own     = x[i / 2];
        const auto   product = static_cast<float>(dot(&w.codes[i % 2 * 16], &own.codes[i % 2 * 16], 16));
        lanes[i % 32] += w.scales[i % 2] * (product * own.scale - static_cast<float>(w.bias) / 2 * (w.bias ? own.sum : 0)) -
                         w.offset * (own.scale * static_cast<float>(own.totals[i % 2]));
    }
    for (int width = 16; width > 0; width /= 2) {
        std::transform(lanes.begin(), lanes.begin() + width, lanes.begin() + width, lanes.begin(), std::plus<>());
    }
    return lanes[0];
}

// One thread sums the whole row.
float mmq(const std::vector<weight_block> & row, const input_block * x) {
    float sum = 0;
    for (const weight_block & w : row) {
        const int count = w.scales[0] == w.scales[1] ? 32 : 16;
        if (count == 32) {
            sum += w.scales[0] * x->scale * static_cast<float>(dot(w.codes.data(), x->codes.data(), 32) - w.bias * (x->totals[0] + x->totals[1]));
        }
        for (size_t part = 0; part < 2 && count == 16; ++part) {
            sum += w.scales[part] * x->scale * static_cast<float>(dot(&w.codes[16 * part], &x->codes[16 * part], 16));
        }
        sum -= w.offset == 0 ? 0 : w.offset * x->sum;
        ++x;
    }
    return sum;
}

} // namespace

quantised_input mul_mat(ggml_tensor * node) {
    const ggml_tensor *weights = node->src[0], *x = node->src[1];
    const int64_t      columns = x->ne[0], rows = x->ne[1], blocks = columns / 32;
    GGML_ASSERT(ggml_is_contiguous(x) && ggml_is_matrix(x));

    quantised_input input = { choose_kernel(weights->type, columns, rows), {} };
    input.words.resize(GGML_PAD(rows, 8) * GGML_PAD(columns, 512) / 32 * 9);

    const bool is_mmvq = input.layout == GGML_COMMITLLM_MMVQ, has_mins = weights->type == GGML_TYPE_Q4_K || weights->type == GGML_TYPE_Q5_K;

    std::vector<input_block> inputs;
    for (int64_t i = 0; i < rows * blocks; ++i) {
        input_block & block  = inputs.emplace_back(quantise(static_cast<const float *>(x->data) + 32 * i, is_mmvq));
        auto          scales = bits_as<uint32_t>(block.scale);
        if (is_mmvq || has_mins || weights->type == GGML_TYPE_Q4_0) {
            const std::array<_Float16, 2> halves = { static_cast<_Float16>(block.scale), static_cast<_Float16>(block.sum) };
            scales      = bits_as<uint32_t>(halves);
            block.scale = halves[0];
            block.sum   = halves[1];
        }
        for (int j = 0; j < 32; ++j) {
            store(input, rows, columns, i / blocks, i % blocks * 32 + j, static_cast<int8_t>(block.codes[j]), scales);
        }
    }

    std::vector<weight_block> row(blocks);
    for (int64_t output = 0; output < weights->ne[1]; ++output) {
        for (int64_t i = 0; i < blocks; ++i) {
            row[i] = unpack(weights->type, static_cast<const uint8_t *>(weights->data) + output * weights->nb[1], i);
            if (has_mins && input.layout == GGML_COMMITLLM_MMQ) {
                row[i].scales.fill(half(row[i].scales[0]));
                row[i].offset = half(row[i].offset);
            }
        }
        for (int64_t i = 0; i < rows; ++i) {
            static_cast<float *>(node->data)[i * node->ne[0] + output] = (is_mmvq ? mmvq : mmq)(row, &inputs[i * blocks]);
        }
    }
    return input;
}

} // namespace emulated
