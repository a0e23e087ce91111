#include "self_check.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "steps.h"

namespace octavo {
namespace {

using Bytes = std::vector<std::byte>;

// A convolution padded by half its window, with numbers from the whole range of their types.
class Layer {
 public:
  Layer(Index height, Index width, Index inputs, Index outputs, Index size, Index stride,
        bool depthwise = false)
      : outputs_(outputs),
        depth_(depthwise ? 1 : inputs),
        geometry_{1, inputs, axis(1, 1, 1), axis(height, size, stride), axis(width, size, stride)},
        results_(position_rows(geometry_) * geometry_.width.positions * outputs),
        x_(noise<uint8_t>(height * width * inputs)),
        residual_(noise<uint8_t>(results_)),
        weights_(noise<int8_t>(outputs * depth_ * size * size)),
        table_(table_bytes(outputs) / 4) {
    const Coefficients header{7, 90, 120, 0.25f, -120, 130, 1};
    std::memcpy(table_.data(), &header, sizeof header);
    int32_t* rows = table_.data() + kHeaderWords;
    for (Index c = 0; c < outputs; ++c) {
      const float multiplier = (0.02f + 0.0001f * c) / (depth_ * size * size), bias = 0.3f * c;
      rows[c] = 100 * c - 3000;
      std::memcpy(rows + row_words(outputs) + c, &multiplier, 4);
      std::memcpy(rows + 2 * row_words(outputs) + c, &bias, 4);
    }
  }

  // The raw sums, and the requantized result with and without a residual.
  Bytes integer_results(const Tier& tier, Product product) const {
    const Filters<int8_t> filters{weights_.data(), outputs_, depth_, taps(geometry_)};
    const std::vector<float> reals(weights_.begin(), weights_.end());
    const auto packed = std::make_shared<PackedWeights>(
        depth_ == 1 ? pack_depthwise(tier, {reals.data(), outputs_, 1, filters.taps}, Type::kUint8)
        : product == Product::kWinograd && filters.taps == 9
            ? pack_winograd(tier, filters, 4)
            : pack_direct(tier, filters, 1,
                          product == Product::kWinograd ? tier.any_bytes->product : product,
                          std::vector<int32_t>(outputs_)));
    Bytes results;
    run(packed, constant(x_), {}, Type::kInt32, results);
    run(packed, constant(x_), {}, Type::kUint8, results);
    run(packed, constant(x_), constant(residual_), Type::kUint8, results);
    return results;
  }

  Bytes float_results(const Tier& tier) const {
    const std::vector<float> x(x_.begin(), x_.end());
    std::vector<float> weights(weights_.begin(), weights_.end());
    for (float& weight : weights) weight /= 3;  // so that the products are rounded
    Layer plain = *this;                        // a float layer's offsets are 0
    std::fill_n(plain.table_.begin() + kHeaderWords, outputs_, 0);
    const Filters<float> filters{weights.data(), outputs_, depth_, taps(geometry_)};
    Bytes results;
    plain.run(std::make_shared<PackedWeights>(pack_direct(tier, filters, 1)), constant(x), {},
              Type::kFloat32, results);
    return results;
  }

 private:
  static Axis axis(Index extent, Index size, Index stride) {
    return {extent, size, stride, 1, size / 2, size / 2, ceil_div(extent, stride)};
  }

  template <class T>
  static std::vector<T> noise(Index count) {
    std::minstd_rand random(count);
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(random() >> 8);
    return values;
  }

  template <class T>
  static Place constant(const std::vector<T>& values) {
    return {
        .constant = {std::shared_ptr<void>(), reinterpret_cast<const std::byte*>(values.data())},
        .constant_size = std::ssize(values) * Index{sizeof(T)}};
  }

  // Appends to `results`.
  void run(const std::shared_ptr<PackedWeights>& packed, const Place& x, const Place& residual,
           Type y_type, Bytes& results) const {
    Request request{};
    request.tier = packed->tier;
    request.threads = 1;
    request.places = {x, residual, constant(table_), Place{0}};
    request.x_type = packed->x_type;
    request.y_type = y_type;
    request.table_channels = outputs_;
    const Index size = results_ * size_of(y_type);
    const AlignedBytes y(size);
    const Buffer buffer{y.data(), size, true};
    Program({conv_step(request, geometry_, packed)}, 1).run({&buffer, 1}, [] {});
    results.insert(results.end(), y.data(), y.data() + size);
  }

  Index outputs_, depth_;
  Geometry geometry_;
  Index results_;
  std::vector<uint8_t> x_, residual_;
  std::vector<int8_t> weights_;
  std::vector<int32_t> table_;
};

}  // namespace

bool agrees(const Tier& tier, const Tier& trusted) {
  // Rows, depths and channels that end within a tile, a step and a vector, both gathered and in
  // place.
  const Layer layers[] = {{6, 7, 11, 85, 3, 1},       {7, 7, 128, 40, 1, 1},
                          {5, 1, 70, 17, 1, 1},       {3, 5, 68, 24, 3, 1},
                          {6, 9, 88, 88, 3, 2, true}, {5, 4, 104, 104, 5, 1, true}};
  for (const Layer& layer : layers) {
    const Bytes expected = layer.integer_results(trusted, trusted.any_bytes->product);
    for (const Multiplier* by : tier.multipliers) {
      if (!by || by->product == Product::kFloat || by->product == Product::kChain) continue;
      if (by->product == Product::kQuad && !tier.exact_quads) continue;  // needs bounded weights
      if (layer.integer_results(tier, by->product) != expected) return false;
    }
  }
  return layers[0].float_results(tier) == layers[0].float_results(trusted);
}

}  // namespace octavo
