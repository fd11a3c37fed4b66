// The kernels of portal_blue, portal_copy and portal_orange.
//
//     skip ──► Blue ── ticket ──► Copy ── ticket ──► Orange ──► skip
//                └─ phony ─┐       ▲ └──── phony ──────┘
//                          ▼       │ phony
//     main ─────────────► Join ─► Fork ─────────────────────► main
//
// The gradient goes along the tickets' edges, and the phonies only order the backward pass.
//
// `traced` is set by the tracing kernels. A compiler takes these ops' results for fresh memory and
// reuses their inputs' buffers, so in its graphs they copy where eager code shares.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <tuple>

namespace crosslane {

using TicketAndPhony = std::tuple<at::Tensor, at::Tensor>;

/// `mailbox` is the phony of an earlier blue of the same portal.
TicketAndPhony portal_blue(const at::Tensor& tensor, const std::optional<at::Tensor>& mailbox,
                           bool traced = false);
at::Tensor portal_orange(const at::Tensor& ticket, const at::Tensor& phony, bool traced = false);
TicketAndPhony portal_copy(const at::Tensor& ticket, const at::Tensor& phony, std::string_view prev,
                           std::string_view next, bool traced = false);

namespace kernels {

void check_portal_blue(const at::Tensor& tensor);

using Blue = decltype(crosslane::portal_blue);
using Orange = decltype(crosslane::portal_orange);
using Copy = decltype(crosslane::portal_copy);

Blue portal_blue, portal_blue_shape, portal_blue_inline, portal_blue_autograd;
Orange portal_orange, portal_orange_shape, portal_orange_inline, portal_orange_autograd;
Copy portal_copy, portal_copy_shape, portal_copy_inline, portal_copy_autograd;

}  // namespace kernels
}  // namespace crosslane
