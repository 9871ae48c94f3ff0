cmake_minimum_required(VERSION 3.18)
project(hixl LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS hixl/native/*.cpp)
list(FILTER sources EXCLUDE REGEX "vector_kernels")
nanobind_add_module(_native NOMINSIZE LTO ${sources})
target_include_directories(_native PRIVATE hixl/native hixl/include)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE -Wall -Wextra)

# The kernels are compiled once per instruction set; kernels.cpp picks one at run time.
function(add_kernels name)
  add_library(${name} OBJECT hixl/native/kernels/vector_kernels.cpp)
  target_include_directories(${name} PRIVATE hixl/native)
  target_compile_definitions(${name} PRIVATE HIXL_KERNELS=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernels(baseline_kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2_kernels -mavx2 -mf16c)
  add_kernels(avx512_kernels -mavx512f -mavx512bw -mavx512dq -mprfchw)
endif()

install(TARGETS _native LIBRARY DESTINATION hixl)
# Python runs this file when it starts, so that with HIXL_NPU=1 a script can import torch_npu first.
install(FILES packaging/hixl_npu.pth DESTINATION .)
