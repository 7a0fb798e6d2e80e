#include "bench/shapes.h"

#include <algorithm>
#include <array>
#include <random>
#include <utility>

namespace quantd::bench {
namespace {

struct Model {
  int hidden;
  int inner;
  int queries;  // The outputs of that projection.
  int keys;
};

constexpr auto kModels = std::to_array<Model>({
    {768, 3072, 768, 768},      // BERT base
    {1024, 3072, 2048, 1024},   // Qwen3 0.6B
    {1280, 5120, 1280, 1280},   // Whisper large
    {1536, 8960, 1536, 256},    // Qwen2.5 1.5B
    {2048, 8192, 2048, 512},    // Llama 3.2 1B
    {2048, 5632, 2048, 256},    // TinyLlama
    {2048, 11008, 2048, 256},   // Qwen2.5 3B
    {2304, 9216, 2048, 1024},   // Gemma 2 2B
    {2560, 9728, 4096, 1024},   // Qwen3 4B
    {3072, 8192, 3072, 1024},   // Llama 3.2 3B
    {3584, 18944, 3584, 512},   // Qwen2.5 7B
    {3840, 15360, 4096, 2048},  // Gemma 3 12B
    {4096, 11008, 4096, 4096},  // Llama 2 7B
    {4096, 14336, 4096, 1024},  // Llama 3 8B
    {4096, 12288, 4096, 1024},  // Qwen3 8B
    {5120, 13824, 5120, 1024},  // Qwen2.5 14B
    {5120, 17920, 5120, 1280},  // Phi-4
    {5120, 25600, 8192, 1024},  // Qwen3 32B
    {5376, 21504, 4096, 2048},  // Gemma 3 27B
    {6144, 16384, 6144, 1024},  // Codestral 22B
    {7168, 20480, 7168, 1024},  // Yi 34B
    {8192, 28672, 8192, 1024},  // Llama 3 70B
});

std::vector<Size> Crossed(const std::vector<std::pair<int, int>>& shapes,
                          const std::vector<int64_t>& token_counts) {
  std::vector<Size> sizes;
  sizes.reserve(shapes.size());
  for (const auto& [n, k] : shapes) sizes.push_back({n, k, token_counts});
  return sizes;
}

}  // namespace

std::vector<Size> RealLayers() {
  return Crossed({{1536, 2048},
                  {2048, 768},
                  {1024, 4096},
                  {6144, 4096},
                  {7168, 2048},
                  {5120, 25600},
                  {18944, 3584},
                  {151936, 2560}},
                 {1, 24, 96, 160, 384, 777});
}

std::vector<Size> LargeLayers() {
  return Crossed({{4096, 4096}, {14336, 4096}, {4096, 14336}, {21504, 8192}, {28672, 8192}},
                 {1, 16, 64, 256, 1024, 4096});
}

std::vector<Size> DrawLayers(uint64_t seed, int count) {
  std::mt19937_64 random(seed);
  const auto below = [&random](size_t limit) { return static_cast<int>(random() % limit); };
  std::vector<int64_t> token_counts;
  for (const auto& [least, most] :
       {std::pair(1, 8), {9, 32}, {33, 96}, {97, 224}, {225, 500}, {501, 1000}}) {
    token_counts.push_back(least + below(most - least + 1));
  }
  std::vector<std::pair<int, int>> shapes;
  while (std::ssize(shapes) < count) {
    const auto [hidden, inner, queries, keys] = kModels.at(below(kModels.size()));
    const int gpus = std::array{1, 1, 2, 4}.at(below(4));
    const auto layers = std::to_array<std::pair<int, int>>({{(queries + 2 * keys) / gpus, hidden},
                                                            {hidden, queries / gpus},
                                                            {inner / gpus, hidden},
                                                            {2 * inner / gpus, hidden},
                                                            {hidden, inner / gpus}});
    const std::pair shape = layers.at(below(layers.size()));
    // Other kernels, beside which these are timed, take no other shapes.
    const bool is_even = shape.first % 128 == 0 && shape.second % 128 == 0;
    if (is_even && std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
  }
  return Crossed(shapes, token_counts);
}

}  // namespace quantd::bench
