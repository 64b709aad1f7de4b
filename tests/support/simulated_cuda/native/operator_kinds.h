// What CUDA's operators accept, and what they cost, by name. Names come without "aten::".
#pragma once

#include <initializer_list>
#include <string_view>

namespace simulated {

inline bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  for (auto prefix : prefixes) {
    if (name.starts_with(prefix)) return true;
  }
  return false;
}

inline bool is_copy(std::string_view name) {
  return name == "copy_" || name == "_foreach_copy_";
}

inline bool is_indexing(std::string_view name) {
  return name == "index" || name == "_index_put_impl_";
}

// Beside the pointwise operators, these take a host tensor of no dimensions as a number.
inline bool takes_host_scalars(std::string_view name) {
  return is_indexing(name) ||
         starts_with_any(name, {"fill_", "masked_fill", "index_fill", "where", "_foreach_", "floor_divide", "eq", "ne",
                                "lt", "le", "gt", "ge", "bitwise_", "div", "remainder"});
}

// The host needs a value from the device: the result itself, or its size.
inline bool waits_for_device(std::string_view name) {
  return starts_with_any(name, {"_local_scalar_dense", "nonzero", "masked_select", "_unique", "unique_", "equal",
                                "repeat_interleave", "bincount", "_ctc_loss"});
}

inline bool launches_nothing(std::string_view name) {
  return name == "unfold" ||
         starts_with_any(name, {"empty", "as_strided", "view", "_reshape_alias", "resize_", "set_", "is_set_to"});
}

// These have no CPU kernel of their own, and their generic one would look for CUDA's libraries or run piecemeal.
inline bool must_run_whole(std::string_view name) {
  return name == "copy_" || name == "convolution" || name == "convolution_backward" || name.starts_with("_foreach_");
}

}  // namespace simulated
