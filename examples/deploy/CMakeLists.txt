# cmake -S . -B build -DTORCH_ROOT=<libtorch, or the folder of the torch package> && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(runner CXX)

# find_package(Torch) would ask for the CUDA toolkit, which running a package does not need.
find_path(TORCH_INCLUDE ATen/ATen.h PATHS ${TORCH_ROOT}/include NO_DEFAULT_PATH REQUIRED)

add_executable(runner runner.cpp)
target_compile_features(runner PRIVATE cxx_std_20)
target_include_directories(runner SYSTEM PRIVATE ${TORCH_INCLUDE})
target_link_directories(runner PRIVATE ${TORCH_ROOT}/lib)
# Nothing refers to libtorch_cuda by name, but loading it is what teaches libtorch to run GPU packages.
target_link_options(runner PRIVATE -Wl,--no-as-needed)
target_link_libraries(runner PRIVATE torch torch_cpu c10)
