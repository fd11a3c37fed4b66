#pragma once

#include <crosslane/packed_variable.h>

namespace crosslane {

/// Throws unless every component has memory to read.
void check_readable(const PackedVariable& variable, const char* method);
/// The same, and unless every component but `source` can be written to.
void check_fillable(const PackedVariable& variable, const char* method,
                    const at::Tensor& source = {});

}  // namespace crosslane
