// Runs the package of export_llama.py with libtorch alone, and times it.
//
//     runner PACKAGE BATCH LENGTH [OUTPUT]
//
// OUTPUT receives the result as raw float32.
#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <chrono>
#include <fstream>
#include <iostream>

constexpr int64_t VOCABULARY = 32000;
constexpr std::chrono::milliseconds TIMED_FOR{300};

// Each row is shorter than the one before, and padded on the right.
std::vector<at::Tensor> padded_batch(int64_t batch, int64_t length, at::Device device) {
  const at::Tensor rows = at::arange(batch, device).unsqueeze(1), positions = at::arange(length, device);
  return {(positions * 7919 + rows) % VOCABULARY, (positions < length - rows * (length / (2 * batch))).to(at::kLong)};
}

double milliseconds_per_run(torch::inductor::AOTIModelPackageLoader& model, const std::vector<at::Tensor>& inputs) {
  const auto start = std::chrono::steady_clock::now();
  const auto elapsed = [&] { return std::chrono::steady_clock::now() - start; };
  at::Tensor output;
  int runs = 0;
  for (; elapsed() < TIMED_FOR; ++runs) output = model.run(inputs)[0];
  output.flatten()[0].item();  // waits for the GPU
  return std::chrono::duration<double, std::milli>(elapsed()).count() / runs;
}

int main(int count, char** arguments) try {
  if (count != 4 && count != 5) throw std::invalid_argument("usage: runner PACKAGE BATCH LENGTH [OUTPUT]");
  const int64_t batch = std::stoll(arguments[2]), length = std::stoll(arguments[3]);
  if (batch < 1 || length < 1) throw std::invalid_argument("BATCH and LENGTH must be positive");

  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const auto inputs = padded_batch(batch, length, at::Device(model.get_metadata().at("AOTI_DEVICE_KEY")));
  const at::Tensor output = model.run(inputs)[0].to(at::kCPU, at::kFloat).contiguous();
  if (count == 5) {
    std::ofstream file(arguments[4], std::ios::binary);
    if (!file.write(static_cast<const char*>(output.data_ptr()), output.nbytes())) {
      throw std::runtime_error(std::string("cannot write ") + arguments[4]);
    }
  }
  milliseconds_per_run(model, inputs);  // warms up
  std::cout << output.sizes() << " in " << milliseconds_per_run(model, inputs) << " ms\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
