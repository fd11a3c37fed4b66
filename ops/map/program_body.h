#pragma once

#include "graph/interpreter.h"
#include "map/body.h"

namespace crosslane::mapping {

/// Runs a map that a program holds as any other map runs.
Tensors run_nested(const std::shared_ptr<const graph::Program>& program, at::TensorList xs,
                   at::TensorList args, std::optional<int64_t> chunk_size);

/// A recorded or parsed body.
class ProgramBody final : public Body {
 public:
  ProgramBody(std::shared_ptr<const graph::Program> program, at::TensorList args,
              graph::NestedMap nested_map = &run_nested)
      : program_(std::move(program)), args_(args.vec()), nested_map_(nested_map) {}

  Tensors run(at::TensorList slices) override {
    return graph::interpret(*program_, slices, args_, nested_map_);
  }
  size_t identity() const override { return std::hash<const void*>()(program_.get()); }

 private:
  std::shared_ptr<const graph::Program> program_;
  Tensors args_;
  graph::NestedMap nested_map_;
};

}  // namespace crosslane::mapping
