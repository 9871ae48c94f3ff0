# Builds the core with the compiler and flags that checks.mk gives, and two programs that test it.
cmake_minimum_required(VERSION 3.18)
project(checks LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
add_subdirectory(../.. core)

set(uses_python "bind_[a-z]+|module|call|external|operand|python_stacks|sampler|entry|index")
set(without_python "$<FILTER:$<TARGET_OBJECTS:_native>,EXCLUDE,/(${uses_python})[.]>")
get_target_property(kernels _native LINK_LIBRARIES)
list(FILTER kernels INCLUDE REGEX "_kernels$")

foreach(program digests threads)
  add_executable(${program} ${program}.cpp ${without_python})
  target_include_directories(${program} PRIVATE ../../hixl/native)
  target_compile_options(${program} PRIVATE -Wall -Wextra)
  target_link_libraries(${program} PRIVATE ${kernels} ${CMAKE_DL_LIBS})
endforeach()
