// CUDA's fast functions, which are not correctly rounded. Each result here is off by a pseudo-random part of the error
// that CUDA documents for it, the same part for the same argument.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <typename To, typename From> To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof(to));
    return to;
}

inline float half(float value) {
    return static_cast<_Float16>(value);
}

// Between -1 and 1.
inline double noise(double seed) {
    const uint64_t mixed = bits_as<uint64_t>(seed) * 0x9e3779b97f4a7c15;
    return static_cast<double>(static_cast<int64_t>((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9)) * 0x1p-63;
}

// Rounding to float takes half an ulp of the two.
inline float within_two_ulp(double exact) {
    const auto binade = bits_as<double>(bits_as<uint64_t>(exact) & uint64_t{ 0x7ff } << 52);
    return std::isfinite(exact) ? static_cast<float>(exact + 1.5 * 0x1p-23 * binade * noise(exact)) : static_cast<float>(exact);
}

inline float divide(float a, float b) {
    return within_two_ulp(static_cast<double>(a) / b);
}

inline float fast_exp(float x) {
    return within_two_ulp(std::exp2(static_cast<double>(x * 1.44269504F)));
}

} // namespace emulated
