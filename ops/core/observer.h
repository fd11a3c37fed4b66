// Seeing each op that a thread runs. Map, recompute and C++ stages all observe through here.
//
//     a call ─► kRewriter ─► kCalls ─► kKernels ─► vmap, autocast, autograd ─► its kernel
//                                         ▲                                       │
//                                         └─── the ops that a composite op calls ─┘
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/torch_private.h"

namespace crosslane {

class Observer {
 public:
  /// A thread has at most one observer in each role: the innermost.
  enum class Role : uint8_t {
    kRewriter,  // Replaces arguments, before any other sees them.
    kCalls,     // Sees ops as they are called.
    kKernels,   // Sees no views or composite ops of ATen, which cost it nothing.
  };

  /// Makes an observer this thread's while it lives. Null hides ops from the enclosing one.
  class Scope {
   public:
    Scope(Role role, Observer* observer);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    Observer* enclosing() const { return enclosing_; }

   private:
    Role role_;
    Observer* enclosing_;
    std::optional<torch_private::ForceDispatchKeyGuard> keys_;
  };

  virtual ~Observer() = default;
  /// Whether it has taken an op, so that what runs now is not the model's own code.
  virtual bool is_busy() const { return false; }

  static Observer* innermost(Role role);
  /// The fallbacks of the two dispatch keys.
  static void see_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack);
  static void see_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack);
  /// Whether an op of ATen computes something itself. The others need not reach `see_kernel`.
  static bool is_kernel(const c10::OperatorHandle& op);

 protected:
  /// Must leave the op's results on the stack, as `pass_on` does.
  virtual void see(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack& stack) = 0;
  /// Hands the op to what comes after the role.
  static void pass_on(Role role, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack);

 private:
  static void hand_to(Role role, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack);
};

}  // namespace crosslane
