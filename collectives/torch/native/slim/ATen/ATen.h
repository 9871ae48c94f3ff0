// Replaces the header that declares all of PyTorch's operators, which halves the compile time.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
