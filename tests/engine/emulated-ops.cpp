// The arithmetic of CUDA's kernels for the steps between the matmuls.

#include "emulated-cuda.h"
#include "emulated-math.h"
#include "ggml-impl.h"

#include <algorithm>
#include <array>
#include <limits>

namespace emulated {
namespace {

template <typename T = float> T * at(const ggml_tensor * tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

float dot(const float * a, const float * b, int64_t count) {
    std::array<float, 16> lanes = {};
    for (int64_t i = 0; i < count; i += 16) {
        for (int lane = 0; lane < 16; ++lane) {
            lanes[lane] += a[i + lane] * b[i + lane];
        }
    }
    for (int width = 8; width > 0; width /= 2) {
        std::transform(lanes.begin(), lanes.begin() + width, lanes.begin() + width, lanes.begin(), std::plus<>());
    }
    return lanes[0];
}

std::vector<float> widened(const ggml_tensor * cache, int64_t head, int64_t stream) {
    std::vector<float> rows(cache->ne[0] * cache->ne[1]);
    for (int64_t cell = 0; cell < cache->ne[1]; ++cell) {
        std::copy_n(at<_Float16>(cache, cell, head, stream), cache->ne[0], &rows[cell * cache->ne[0]]);
    }
    return rows;
}

// Softmax over the cache in its own order, a tile at a time. `narrow` rounds what the kernel keeps in its registers.
template <typename Narrow>
void attend(const float * query, float scale, const std::vector<float> & keys, const std::vector<float> & values, const _Float16 * mask,
            int64_t size, float * output, Narrow narrow) {
    constexpr int tile = 64, step = 16;
    constexpr float lowest = -std::numeric_limits<float>::infinity();

    std::vector<float> scaled(size), sums(size), added(size);
    std::transform(query, query + size, scaled.begin(), [&](float q) { return narrow(narrow(scale) * narrow(q)); });

    float best = -1e30F, total = 0;
    for (int64_t first = 0; first < static_cast<int64_t>(keys.size()) / size; first += tile) {
        std::array<float, tile> scores;
        for (int i = 0; i < tile; ++i) {
            scores[i] = mask[first + i] == 0 ? dot(scaled.data(), &keys[(first + i) * size], size) : lowest;
        }
        if (const float raised = *std::max_element(scores.begin(), scores.end()) + 3 * 0.6931F; raised > best) {
            const float by = best - raised < -20 ? 0 : fast_exp(best - raised);
            std::for_each(sums.begin(), sums.end(), [&](float & sum) { sum = narrow(sum * narrow(by)); });
            total *= by;
            best = raised;
        }
        for (int i = 0; i < tile; ++i) {
            if (scores[i] != lowest) {
                const float weight = fast_exp(scores[i] - best);
                total += weight;
                std::transform(added.begin(), added.end(), &values[(first + i) * size], added.begin(),
                               [rounded = narrow(weight)](float sum, float v) { return sum + rounded * v; });
            }
            if (i % step == step - 1) {
                std::transform(sums.begin(), sums.end(), added.begin(), sums.begin(), [&](float a, float b) { return narrow(a + b); });
                std::fill(added.begin(), added.end(), 0.0F);
            }
        }
    }
    std::transform(sums.begin(), sums.end(), output, [&](float sum) { return divide(sum, total); });
}

} // namespace

void rms_norm(ggml_tensor * node) {
    const int64_t width = node->ne[0];
    for (int64_t row = 0; row < node->ne[1]; ++row) {
        const float * x = at(node->src[0], row);

        std::array<float, 256> threads = {};
        for (int64_t i = 0; i < width; ++i) {
            threads[i % 256] += x[i] * x[i];
        }
        for (int count = 128; count > 0; count /= 2) {
            std::transform(threads.begin(), threads.begin() + count, threads.begin() + count, threads.begin(), std::plus<>());
        }
        const double mean  = divide(threads[0], static_cast<float>(width)) + ggml_get_op_params_f32(node, 0);
        const float  scale = within_two_ulp(1 / std::sqrt(mean));
        std::transform(x, x + width, at(node, row), [&](float value) { return scale * value; });
    }
}

void swiglu(ggml_tensor * node) {
    GGML_ASSERT(ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU && node->src[1]);
    const float * gate = at(node->src[0], 0);
    std::transform(gate, gate + ggml_nelements(node), at(node->src[1], 0), at(node, 0),
                   [](float g, float up) { return divide(g, 1 + fast_exp(-g)) * up; });
}

// A GPU has one error for the logarithm of a model's step. Here each position has another, so that tests meet the worst.
void rope(ggml_tensor * node) {
    constexpr double turn = 2 * M_PI;
    const float      step = std::pow(ggml_get_op_params_f32(node, 5), -2.0F / static_cast<float>(node->ne[0]));
    for (int64_t row = 0; row < node->ne[2]; ++row) {
        const auto position  = static_cast<float>(at<int32_t>(node->src[1], 0)[row]);
        const auto logarithm = static_cast<float>(std::log2(static_cast<double>(step)) + 0x1p-22 * noise(position));
        for (int64_t pair = 0; pair < node->ne[0] / 2; ++pair) {
            const float  angle = position * within_two_ulp(std::exp2(static_cast<double>(static_cast<float>(pair) * logarithm)));
            const double reduced = turn * (divide(angle, node->src[2] ? at(node->src[2], 0)[pair] : 1) * static_cast<float>(1 / turn));
            const auto   sin = static_cast<float>(std::sin(reduced) + 0x1p-22 * noise(reduced));
            const auto   cos = static_cast<float>(std::cos(reduced) + 0x1p-22 * noise(-reduced));
            for (int64_t head = 0; head < node->ne[1]; ++head) {
                const float a = at(node->src[0], head, row)[2 * pair], b = at(node->src[0], head, row)[2 * pair + 1];
                at(node, head, row)[2 * pair]     = a * cos - b * sin;
                at(node, head, row)[2 * pair + 1] = a * sin + b * cos;
            }
        }
    }
}

// The vector kernel, in floats, takes a single row. The tensor-core kernel, in halves, takes all else.
void flash_attention(ggml_tensor * node) {
    const ggml_tensor *q = node->src[0], *k = node->src[1], *mask = node->src[3];
    const int64_t      group = q->ne[2] / k->ne[2];
    const float        scale = ggml_get_op_params_f32(node, 0);
    GGML_ASSERT(k->ne[1] % 64 == 0 && q->ne[0] % 16 == 0);
    for (int64_t stream = 0; stream < q->ne[3]; ++stream) {
        for (int64_t kv_head = 0; kv_head < k->ne[2]; ++kv_head) {
            const std::vector<float> keys = widened(k, kv_head, stream), values = widened(node->src[2], kv_head, stream);
            for (int64_t i = 0; i < group * q->ne[1]; ++i) {
                const int64_t head = kv_head * group + i % group, row = i / group;
                const auto    run  = [&](auto narrow) {
                    attend(at(q, row, head, stream), scale, keys, values, at<_Float16>(mask, row, 0, stream), q->ne[0], at(node, head, row, stream), narrow);
                };
                if (q->ne[1] * q->ne[3] == 1) {
                    run([](float value) { return value; });
                } else {
                    run([](float value) { return half(value); });
                }
            }
        }
    }
}

} // namespace emulated
