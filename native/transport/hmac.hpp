#pragma once

#include <array>
#include <span>
#include <string_view>

namespace coterie::tls {

using Signature = std::array<unsigned char, 32>;

// HMAC-SHA256.
Signature sign(std::string_view key, std::span<const std::byte> data);
// Whether `signature`, which need not be aligned, is that of `data`.
bool verify(std::string_view key, std::span<const std::byte> data, const void* signature);

}  // namespace coterie::tls
