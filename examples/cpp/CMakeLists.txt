cmake_minimum_required(VERSION 3.18)
project(classify CXX)
set(CMAKE_CXX_STANDARD 17)

set(ONNXRUNTIME_ROOT "" CACHE PATH "The folder that holds ONNX Runtime's include and lib")
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h REQUIRED
          HINTS ${ONNXRUNTIME_ROOT}/include PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME onnxruntime REQUIRED HINTS ${ONNXRUNTIME_ROOT}/lib)

# Found piece by piece, since Linux distributions ship OpenCV's CMake files only with the whole of it.
find_path(OPENCV_INCLUDE opencv2/imgcodecs.hpp REQUIRED PATH_SUFFIXES opencv4)
find_library(OPENCV_CORE opencv_core REQUIRED)
find_library(OPENCV_IMGCODECS opencv_imgcodecs REQUIRED)
find_library(OPENCV_IMGPROC opencv_imgproc REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(classify classify.cpp)
target_include_directories(classify PRIVATE ${ONNXRUNTIME_INCLUDE} ${OPENCV_INCLUDE})
# conda-forge's ONNX Runtime needs the C++ library that lies beside it.
target_link_directories(classify PRIVATE ${ONNXRUNTIME_ROOT}/lib)
target_link_libraries(classify PRIVATE
    ${ONNXRUNTIME} ${OPENCV_CORE} ${OPENCV_IMGCODECS} ${OPENCV_IMGPROC} nlohmann_json::nlohmann_json)
