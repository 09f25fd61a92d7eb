// Element types, and single values of them.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

// CUDA's small floating-point types. They are only named here, so no CUDA header is needed.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace hostline {

/// The type of an array's elements.
class DType {
 public:
  /// Takes a name such as "float32", "bfloat16" or "float8_e4m3fn". "V4" means four opaque bytes.
  explicit DType(std::string_view name);
  DType(const char* name) : DType(std::string_view(name)) {}
  /// Takes DLPack's type code and the number of bytes in one element.
  constexpr DType(std::uint8_t code, std::uint32_t size) : code_(code), size_(size) {}

  /// Returns the dtype that the C++ type `T` stands for, which `kDTypeOf` decides.
  template <typename T>
  static constexpr DType of();

  std::string name() const;
  constexpr std::uint8_t code() const { return code_; }
  constexpr std::size_t size() const { return size_; }
  /// Whether the elements are bytes that hostline can copy but cannot convert.
  constexpr bool is_opaque() const { return code_ == kOpaque; }

  constexpr bool operator==(DType other) const {
    return code_ == other.code_ && size_ == other.size_;
  }
  constexpr bool operator!=(DType other) const { return !(*this == other); }

  /// DLPack's type codes.
  enum Code : std::uint8_t { kSigned, kUnsigned, kFloat, kOpaque, kBFloat, kComplex, kBool };

 private:
  std::uint8_t code_;
  std::uint32_t size_;
};

inline constexpr DType kFloat16{DType::kFloat, 2};
inline constexpr DType kBFloat16{DType::kBFloat, 2};
inline constexpr DType kFloat8E4M3FN{10, 1};
inline constexpr DType kFloat8E5M2{12, 1};

namespace detail {

template <typename T>
constexpr DType::Code code_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<T>) {
    return std::is_unsigned_v<T> ? DType::kUnsigned : DType::kSigned;
  } else if constexpr (std::is_enum_v<T> && !std::is_same_v<T, std::byte>) {
    return code_of<std::underlying_type_t<T>>();
  } else if constexpr (std::is_floating_point_v<T>) {
    // C++23's std::bfloat16_t has the size of a float16, and fewer digits.
    return std::numeric_limits<T>::digits == 8 ? DType::kBFloat : DType::kFloat;
  } else if constexpr (std::is_same_v<T, std::complex<float>> ||
                       std::is_same_v<T, std::complex<double>>) {
    return DType::kComplex;
  } else {
    return DType::kOpaque;
  }
}

}  // namespace detail

/// The dtype that the C++ type `T` stands for. It is known for bool, integers, enums, floats,
/// `std::complex`, and the CUDA types below. Any other type is opaque, and matches only an opaque
/// array of its size. To give a type a dtype, specialise this before you use the type:
///
///     template <>
///     inline constexpr hl::DType hl::kDTypeOf<c10::Half> = hl::kFloat16;
template <typename T>
inline constexpr DType kDTypeOf{detail::code_of<T>(), sizeof(T)};
template <>
inline constexpr DType kDTypeOf<__half> = kFloat16;
template <>
inline constexpr DType kDTypeOf<__nv_bfloat16> = kBFloat16;
template <>
inline constexpr DType kDTypeOf<__nv_fp8_e4m3> = kFloat8E4M3FN;
template <>
inline constexpr DType kDTypeOf<__nv_fp8_e5m2> = kFloat8E5M2;

template <typename T>
constexpr DType DType::of() {
  constexpr DType dtype = kDTypeOf<std::remove_cv_t<T>>;
  static_assert(dtype.size() == sizeof(T), "kDTypeOf<T> names a dtype of another size than T");
  return dtype;
}

/// One element. It is never converted, so `1.0f` suits only float32. `{}` is the zero of any type.
struct Scalar {
  Scalar() = default;
  template <typename T, typename = std::enable_if_t<!std::is_pointer_v<T>>>
  Scalar(T value) : dtype(DType::of<T>()) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(bytes));
    std::memcpy(bytes.data(), &value, sizeof(T));
  }

  DType dtype{0, 0};
  std::array<std::uint8_t, 16> bytes{};
};

}  // namespace hostline
