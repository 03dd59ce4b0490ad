// From an image file to a label, with a classifier that augwise exported.
//
//     cmake -B build -DONNXRUNTIME_ROOT=/path/to/onnxruntime && cmake --build build
//     ORT_DISABLE_TELEMETRY=1 build/classify classifier.onnx photograph.jpg
//
// Without that variable, ONNX Runtime sends usage data to Microsoft.

#include <array>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>
#include <onnxruntime_cxx_api.h>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

using nlohmann::json;

json metadata(const Ort::Session& session, const char* key) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
  if (!value) throw std::runtime_error("The model is no classifier that augwise exported.");
  return json::parse(value.get());
}

// OpenCV turns the image upright, unless it is given IMREAD_UNCHANGED. It ignores ICC colour profiles.
cv::Mat read_pixels(const std::string& file, const std::string& channel_order) {
  cv::Mat image = cv::imread(file, channel_order == "gray" ? cv::IMREAD_GRAYSCALE : cv::IMREAD_COLOR);
  if (image.empty()) throw std::runtime_error("Cannot read " + file);
  if (channel_order == "RGB") cv::cvtColor(image, image, cv::COLOR_BGR2RGB);
  return image;
}

json classify(Ort::Session& session, const std::string& file) {
  const json classes = metadata(session, "classes");
  cv::Mat image = read_pixels(file, metadata(session, "augwise").at("channel_order"));

  const std::array<int64_t, 4> shape{1, image.rows, image.cols, image.channels()};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto pixels = Ort::Value::CreateTensor<uint8_t>(
      memory, image.data, image.total() * image.channels(), shape.data(), shape.size());

  const char* inputs[] = {"pixels"};
  const char* outputs[] = {"label", "probabilities", "unfamiliar"};
  const auto results = session.Run(Ort::RunOptions{}, inputs, &pixels, 1, outputs, 3);

  const float* probabilities = results[1].GetTensorData<float>();
  return {
      {"label", classes.at(*results[0].GetTensorData<int64_t>())},
      {"probabilities", std::vector<float>(probabilities, probabilities + classes.size())},
      {"unfamiliar", *results[2].GetTensorData<bool>()},
  };
}

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: classify CLASSIFIER.onnx IMAGE\n";
    return 2;
  }
  try {
    Ort::Env environment;
    environment.DisableTelemetryEvents();
    Ort::Session session(environment, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions{});
    std::cout << classify(session, argv[2]) << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
